//! What a rule reads to verify or pin images.

use super::cel;
use super::variables::Analysis;
use crate::policy::{
    Attestation, AttestorSet, ConditionUse, ImageEntry, ImageVerification, Setting,
};

impl Analysis<'_> {
    pub(super) fn image_verification(&mut self, verification: &ImageVerification) {
        self.tracer.looks_up = true;
        self.variable("images");
        let pod = self.pod();
        let secrets = self.tracer.path(&pod, &["spec", "imagePullSecrets"]);
        let owners = self.tracer.metadata("ownerReferences");
        self.tracer.whole(&secrets.or(owners));
        match verification {
            ImageVerification::Entries(entries) => {
                entries.iter().for_each(|it| self.image_entry(it))
            }
            ImageVerification::Cel(policy) => {
                cel::check(&mut self.tracer, &policy.check);
                cel::program(
                    &mut self.tracer,
                    &policy.check.program,
                    policy.expressions(),
                );
            }
        }
    }

    fn image_entry(&mut self, entry: &ImageEntry) {
        let ImageEntry {
            references: _,
            skipped: _,
            attestors,
            attestations,
            deny,
            secrets: _,
            digests: _,
            uses_cache: _,
        } = entry;
        self.attestors(attestors);
        for Attestation {
            name: _,
            predicate_type,
            attestors,
            conditions,
        } in attestations
        {
            self.setting(predicate_type);
            self.attestors(attestors);
            conditions
                .iter()
                .for_each(|it| self.conditions(it, ConditionUse::Exempt));
        }
        if let Some((conditions, message)) = deny {
            self.conditions(conditions, ConditionUse::Restrict);
            message.iter().for_each(|it| self.message(it));
        }
    }

    pub(super) fn attestors(&mut self, sets: &[AttestorSet]) {
        self.tracer.looks_up = true;
        for attestor in sets.iter().flat_map(AttestorSet::attestors) {
            attestor
                .settings()
                .into_iter()
                .for_each(|it| self.setting(it));
        }
    }

    fn setting(&mut self, setting: &Setting) {
        if let Setting::Template(text) = setting {
            self.text(text);
        }
    }
}
