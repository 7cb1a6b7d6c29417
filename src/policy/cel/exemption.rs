//! A PolicyException of policies.kyverno.io.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::Program;
use crate::expr::cel::Dialect;
use crate::policy::exception::Exception;
use crate::policy::key::{Key, PolicyKind};
use crate::policy::reader::{Node, Reader};

pub(crate) struct Exemption {
    /// Empty in an exception that cannot be read, which so exempts nothing.
    pub(in crate::policy) policies: Vec<(PolicyKind, String)>,
    pub(crate) program: Program,
    /// With any of these two the policy still runs, and sees them in `exceptions`.
    pub(crate) images: Vec<String>,
    pub(crate) values: Vec<String>,
    /// `evaluationMode`, if it is set: whether this is for JSON documents, or else for a cluster.
    pub(crate) is_for_payloads: Option<bool>,
    /// `reportResult: pass`.
    pub(crate) counts_as_pass: bool,
    pub(crate) properties: Vec<(String, String)>,
}

impl Exemption {
    pub(crate) fn is_total(&self) -> bool {
        self.images.is_empty() && self.values.is_empty()
    }

    pub(in crate::policy) fn covers(&self, policy: &Key) -> bool {
        (self.policies.iter()).any(|(kind, name)| *kind == policy.kind && *name == policy.name)
    }
}

impl Exception {
    pub(in crate::policy) fn compile_cel(mut reader: Reader, document: &Value) -> Self {
        let (root, nothing) = (Node::root(document), json!({}));
        let spec = (reader.spec(&root)).unwrap_or_else(|| root.child("spec", &nothing));
        let mut exemption = reader.exemption(&spec);
        let ends = [reader.expiry(&spec), reader.end_of_ttl(&root)];
        if !reader.rule.faults.is_empty() {
            exemption.policies.clear();
        }
        Self::of_exemption(reader, exemption, ends.into_iter().flatten().min())
    }
}

impl Reader {
    fn expiry(&mut self, spec: &Node) -> Option<Timestamp> {
        self.text(spec, "expiresAt").and_then(|text| {
            let message = "expected a time such as 2030-01-31T00:00:00Z";
            text.parse()
                .map_err(|_| self.broken(&spec.path_to("expiresAt"), message))
                .ok()
        })
    }

    fn exemption(&mut self, spec: &Node) -> Exemption {
        const FIELDS: [&str; 8] = [
            "policyRefs",
            "matchConditions",
            "images",
            "allowedValues",
            "expiresAt",
            "reportResult",
            "properties",
            "evaluationMode",
        ];
        self.fields(spec, &FIELDS);
        self.required(spec, "policyRefs");
        let kinds = PolicyKind::ALL
            .into_iter()
            .filter(|kind| kind.is_cel() && !kind.is_exception());
        let kinds: Vec<_> = kinds.map(|kind| (kind.kind(), kind)).collect();
        let policies = self.each(spec, "policyRefs", |reader, item| {
            reader.fields(item, &["name", "kind"]);
            let name = reader.required_text(item, "name");
            let kind = reader.required(item, "kind")?;
            Some((reader.as_choice(&kind, &kinds)?, name?.to_owned()))
        });
        let mut program = self.program(Dialect::Kyverno);
        self.cel_conditions(&mut program, spec, "matchConditions");
        let modes = [("Kubernetes", false), ("JSON", true)];
        let properties = self.entries(spec, "properties");
        Exemption {
            policies,
            program,
            images: self.texts(spec, "images"),
            values: self.texts(spec, "allowedValues"),
            is_for_payloads: self.choice(spec, "evaluationMode", &modes),
            counts_as_pass: self.choice(spec, "reportResult", &[("skip", false), ("pass", true)])
                == Some(true),
            properties: (properties.iter())
                .filter_map(|(name, value)| {
                    Some(((*name).to_owned(), self.as_text(value)?.to_owned()))
                })
                .collect(),
        }
    }
}
