//! A cleanup or deleting policy: one rule, which selects the objects to delete on a schedule.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::action::{Actions, FailurePolicy};
use super::background::{Background, BackgroundAccess};
use super::cel::Program;
use super::checks::CLUSTER_KINDS;
use super::condition::Conditions;
use super::context::declared_names;
use super::definition::{Policy, PolicySettings};
use super::filter::{FilterRole, Filters, IDENTITY_FIELDS, is_subresource};
use super::kind::{Phase, RuleBody};
use super::reader::{Node, PolicyReader};
use super::rule::Rule;
use super::schedule::Schedule;
use super::target::KindSelector;
use crate::expr::glob::Glob;
use crate::k8s::attributes::Operation;
use crate::k8s::collection::api_version;
use crate::k8s::pointer::items;

/// The ways in which a deletion can treat an object's dependents.
pub(super) const PROPAGATIONS: [&str; 3] = ["Foreground", "Background", "Orphan"];
const SHARED: [&str; 3] = ["schedule", "conditions", "deletionPropagationPolicy"];

pub(crate) struct Cleanup {
    pub(crate) schedule: Schedule,
    pub(crate) propagation: Option<&'static str>,
    pub(crate) conditions: CleanupConditions,
}

/// What must hold of an object that matches, for it to be deleted.
pub(crate) enum CleanupConditions {
    /// They see the object as `target`.
    Classic(Conditions),
    Cel(Box<Program>),
}

impl Policy {
    pub(super) fn compile_cleanup(mut reader: PolicyReader, root: &Node, spec: &Node) -> Self {
        let is_cel = reader.key.kind.is_cel();
        let own: &[&str] = match is_cel {
            true => &["matchConstraints", "variables"],
            false => &["match", "exclude", "context"],
        };
        reader.fields(spec, &[own, &SHARED].concat());
        let schedule = (reader.required_text(spec, "schedule"))
            .and_then(|text| reader.parsed(&spec.path_to("schedule"), text.parse::<Schedule>()));
        let propagations = PROPAGATIONS.map(|name| (name, name));
        let propagation = reader.choice(spec, "deletionPropagationPolicy", &propagations);
        let (matches, mut excludes, context, conditions) = if is_cel {
            let (matches, excludes, program) = reader.deleting_policy(spec);
            let conditions = CleanupConditions::Cel(Box::new(program));
            (matches, excludes, Vec::new(), conditions)
        } else {
            reader.rule.sees_target = true;
            declared_names(spec.value, &mut reader.rule.context_names);
            reader.check_cleanup_policy(spec);
            let matches = reader.candidates(spec, "match", FilterRole::Match);
            let excludes = reader.candidates(spec, "exclude", FilterRole::Exclude);
            let context = reader.context(spec);
            let conditions = CleanupConditions::Classic(reader.conditions(spec, "conditions"));
            (matches, excludes, context, conditions)
        };
        // An object is listed in one version, and is the same object in every other.
        if !matches.is_exact() {
            let kinds = excludes.filters.iter_mut().flat_map(|it| &mut it.kinds);
            kinds.for_each(|kind| kind.version = Glob::new("*"));
        }
        let field = spec.path_to(if is_cel { "matchConstraints" } else { "match" });
        let access = reader.cleanup_access(&matches, &field);
        // Other rules run in spite of some problems. One that deletes does not.
        let body = match (schedule, reader.problems.first()) {
            (Some(schedule), None) => RuleBody::Cleanup(Cleanup {
                schedule,
                propagation,
                conditions,
            }),
            (_, problem) => RuleBody::Unrunnable {
                reason: (problem.map(|it| format!("{}: {}", it.field, it.message)))
                    .unwrap_or_default(),
                phase: Phase::Background,
                may_block: false,
                ignores_deletion: true,
            },
        };
        let rule = Rule {
            context,
            background: Background {
                digest: hex::encode(Sha256::digest(spec.value.to_string())),
                access,
                ..Background::default()
            },
            barred_call: reader.rule.barred_call.take(),
            pass_message: "the policy deletes this resource".into(),
            ..Rule::new("", matches, excludes, body)
        };
        let settings = PolicySettings {
            admission: false,
            background: false,
            emits_warnings: false,
            stops_at_first_rule: false,
            failure_policy: FailurePolicy::Fail,
            timeout_seconds: None,
            actions: Actions::default(),
            match_conditions: None,
        };
        Self::assemble(reader, root, settings, vec![rule], &json!({}))
    }
}

impl PolicyReader {
    fn check_cleanup_policy(&mut self, spec: &Node) {
        self.required(spec, "match");
        let excluded = items(spec.value, "/exclude/any");
        if (items(spec.value, "/match/any").iter()).any(|filter| excluded.contains(filter)) {
            let message = "the policy is matching an empty set: it excludes what it matches";
            self.broken(&spec.path_to("exclude"), message);
        }
        for (index, entry) in items(spec.value, "/context").iter().enumerate() {
            for key in ["configMap", "imageRegistry"] {
                if entry.get(key).is_some_and(|source| !source.is_null()) {
                    let field = spec.path_to(&format!("context[{index}].{key}"));
                    let message = format!("{key} is not allowed in a cleanup policy; use apiCall");
                    self.broken(&field, message);
                }
            }
        }
    }

    fn candidates(&mut self, spec: &Node, key: &str, role: FilterRole) -> Filters {
        let Some(block) = spec.get(key) else {
            return Filters::default();
        };
        let mut filters = self.as_filters(&block, role);
        // The server prunes these where the definition is Kyverno's.
        let mut beside = ["resources"].iter().chain(&IDENTITY_FIELDS);
        if let Some(found) = beside.find_map(|key| block.filled(key)) {
            self.broken(
                &found.path,
                "a cleanup policy's filters go under `any` or `all`",
            );
        }
        if filters.filters.iter().any(|it| it.names_identity()) {
            let message = "user info is not allowed in a cleanup policy, since no user makes a request; remove subjects, roles and clusterRoles";
            self.broken(&block.path, message);
        }
        if role == FilterRole::Match && filters.kinds().next().is_none() {
            let message = "no kind is named, so nothing is deleted; add `resources.kinds`";
            self.warn(&block.path, message);
        }
        // `operations` is ignored: a candidate is judged as a creation.
        for filter in &mut filters.filters {
            filter.operations.fill(Operation::Create);
        }
        filters
    }

    fn cleanup_access(&mut self, matches: &Filters, field: &str) -> Vec<BackgroundAccess> {
        let mut all = Vec::new();
        for selector @ KindSelector { group, version, .. } in matches.kinds() {
            let Some(kind) = selector.name() else {
                continue;
            };
            if is_subresource(selector) {
                let message = format!("a subresource of {kind} cannot be deleted, and is left out");
                self.warn(field, message);
                continue;
            }
            let is_any_group = group.as_str() == "*";
            if self.key.namespace.is_some() && is_any_group && CLUSTER_KINDS.contains(&kind) {
                let message = format!(
                    "a CleanupPolicy cannot delete the cluster-wide kind {kind}; use a ClusterCleanupPolicy"
                );
                self.broken(field, message);
            }
            let access = BackgroundAccess {
                api_version: match is_any_group {
                    true => String::new(),
                    false => api_version(group.as_str(), version.as_str()),
                },
                kind: kind.to_owned(),
                subresource: String::new(),
                namespace: self.key.namespace.clone(),
                verbs: vec!["list", "delete"],
                field: field.to_owned(),
            };
            if all.last() != Some(&access) {
                all.push(access);
            }
        }
        all
    }
}
