//! The entries of `verifyImages`.

use super::attestors::Verifier;
use super::{AttestorSet, DigestChecks, SecretName, Setting};
use crate::expr::glob::Glob;
use crate::k8s::image::signatures::CosignFormat;
use crate::policy::action::{Action, Actions};
use crate::policy::condition::Conditions;
use crate::policy::reader::{Node, PolicyReader};
use crate::policy::rule::Rule;
use crate::policy::variables::{RuleMessage, has_variable};

const FIELDS: [&str; 18] = [
    "imageReferences",
    "skipImageReferences",
    "type",
    "attestors",
    "attestations",
    "validate",
    "failureAction",
    "repository",
    "cosignOCI11",
    "imageRegistryCredentials",
    "useCache",
    // These are deprecated.
    "image",
    "key",
    "issuer",
    "subject",
    "roots",
    "annotations",
    "additionalExtensions",
];

pub(crate) struct ImageEntry {
    pub(crate) references: Vec<Glob>,
    pub(crate) skipped: Vec<Glob>,
    pub(crate) attestors: Vec<AttestorSet>,
    pub(crate) attestations: Vec<Attestation>,
    /// `validate`: what the named attestations together must not say.
    pub(crate) deny: Option<(Conditions, Option<RuleMessage>)>,
    pub(crate) secrets: Vec<SecretName>,
    pub(crate) digests: DigestChecks,
    pub(crate) uses_cache: bool,
}

pub(crate) struct Attestation {
    /// The variable that holds its predicate in `validate`.
    pub(crate) name: Option<String>,
    pub(crate) predicate_type: Setting,
    /// Never empty.
    pub(crate) attestors: Vec<AttestorSet>,
    /// All must hold.
    pub(crate) conditions: Vec<Conditions>,
}

impl PolicyReader {
    pub(in crate::policy) fn as_image_entry(&mut self, node: &Node) -> Option<ImageEntry> {
        self.fields(node, &[&FIELDS[..], &DigestChecks::FIELDS].concat());
        let mut references = self.globs(node, "imageReferences");
        references.extend(self.text(node, "image").map(Glob::new));
        let skipped = self.globs(node, "skipImageReferences");
        if references.is_empty() {
            return self.missing(node, "no image is named; add `imageReferences`");
        }
        let mut globs = references.iter().chain(&skipped);
        if globs.any(|it| has_variable(it.as_str())) {
            return self.invalid(node, "image references cannot hold variables");
        }
        let tags = match self.flag(node, "cosignOCI11") {
            Some(true) => CosignFormat::TagsOrReferrers,
            _ => CosignFormat::Tags,
        };
        let types = [
            ("Cosign", Some(tags)),
            ("SigstoreBundle", Some(CosignFormat::Bundles)),
            ("Notary", None),
        ];
        let format = self.choice(node, "type", &types).unwrap_or(Some(tags));
        let by = Verifier {
            entry: node,
            format,
        };
        let mut attestors = self.attestor_sets(node, by);
        let attestations = self.each(node, "attestations", |it, item| it.as_attestation(item, by));
        // Beside attestations, it stands for their signer.
        if node.filled("attestations").is_none() {
            attestors.extend(self.deprecated_attestor(by));
        }
        Some(ImageEntry {
            references,
            skipped,
            attestors,
            deny: self.image_deny(node, &attestations),
            attestations,
            secrets: self.registry_credentials(node, "imageRegistryCredentials"),
            digests: self.digest_checks(node),
            uses_cache: self.flag(node, "useCache").unwrap_or(true),
        })
    }

    /// Kyverno refuses a rule that pins where it only audits, or what it cannot put back.
    pub(in crate::policy) fn check_pinning(
        &mut self,
        node: &Node,
        rule: &Rule,
        inherited: &Actions,
    ) {
        if !rule.body.image_verification().is_some_and(|it| it.pins()) {
            return;
        }
        let (field, action) = (node.path_to("verifyImages"), rule.actions.action);
        if action.or(inherited.action) != Some(Action::Enforce) && !inherited.can_enforce() {
            let message = "mutateDigest must be set to false for the failure action Audit";
            self.refuse_in_cluster(&field, message);
        }
        if rule.image_extractors.iter().any(|it| it.query.is_some()) {
            let message = "mutateDigest must be set to false where an extractor has `jmesPath`";
            self.refuse_in_cluster(&field, message);
        }
    }

    fn as_attestation(&mut self, node: &Node, by: Verifier) -> Option<Attestation> {
        let known = ["name", "type", "predicateType", "attestors", "conditions"];
        self.fields(node, &known);
        let written = self.setting(node, "type");
        let Some(predicate_type) = written.or_else(|| self.setting(node, "predicateType")) else {
            return self.missing(node, "`type` is required");
        };
        let mut attestors = self.attestor_sets(node, by);
        attestors.extend(self.deprecated_attestor(by));
        if attestors.is_empty() {
            let message = "anybody who can push could write this attestation; give it `attestors`";
            return self.missing(node, message);
        }
        // The fields of a predicate are variables.
        self.rule.takes_any_variable = true;
        let conditions = self.each(node, "conditions", |it, item| Some(it.as_conditions(item)));
        self.rule.takes_any_variable = false;
        Some(Attestation {
            name: self.text(node, "name").map(str::to_owned),
            predicate_type,
            attestors,
            conditions,
        })
    }

    fn image_deny(
        &mut self,
        entry: &Node,
        attestations: &[Attestation],
    ) -> Option<(Conditions, Option<RuleMessage>)> {
        let validate = self.section(entry, "validate", &["deny", "message"])?;
        let deny = self.section(&validate, "deny", &["conditions"])?;
        if entry.filled("attestations").is_none() {
            self.warn(&deny.path, "it counts only beside `attestations`");
            return None;
        }
        let declared = self.rule.context_names.len();
        let names = attestations.iter().filter_map(|it| it.name.clone());
        (self.rule.context_names).extend(names.chain(["image".to_owned()]));
        let conditions = self.conditions(&deny, "conditions");
        let message = self.message(&validate, "message");
        self.rule.context_names.truncate(declared);
        Some((conditions, message))
    }
}
