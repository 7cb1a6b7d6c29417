//! A PolicyException of policies.kyverno.io.

use jiff::Timestamp;

use super::Program;
use crate::expr::cel::Dialect;
use crate::policy::key::{Key, PolicyKind};
use crate::policy::reader::{Node, PolicyReader};

pub(crate) struct Exemption {
    pub(in crate::policy) policies: Vec<(PolicyKind, String)>,
    pub(crate) program: Program,
    /// With `images` or `values` the policy still runs, and sees them in its variable `exceptions`.
    pub(crate) images: Vec<String>,
    pub(crate) values: Vec<String>,
    /// `evaluationMode`, if it is set: whether this is for JSON documents, or else for a cluster.
    pub(crate) is_for_payloads: Option<bool>,
    /// `reportResult: pass`.
    pub(crate) counts_as_pass: bool,
    pub(crate) properties: Vec<(String, String)>,
}

impl Exemption {
    /// Whether the policy is skipped altogether.
    pub(crate) fn is_total(&self) -> bool {
        self.images.is_empty() && self.values.is_empty()
    }

    pub(in crate::policy) fn covers(&self, policy: &Key) -> bool {
        (self.policies.iter()).any(|(kind, name)| *kind == policy.kind && *name == policy.name)
    }
}

impl PolicyReader {
    pub(in crate::policy) fn expiry(&mut self, spec: &Node) -> Option<Timestamp> {
        let time = self.text(spec, "expiresAt")?.parse();
        let message = "expected a time such as 2030-01-31T00:00:00Z";
        self.parsed(&spec.path_to("expiresAt"), time.map_err(|_| message))
    }

    pub(in crate::policy) fn exemption(&mut self, spec: &Node) -> Exemption {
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
            Some((
                reader.required_choice(item, "kind", &kinds)?,
                name?.to_owned(),
            ))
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
