//! What a scan keeps: a few words for each owner and rule, and never an object.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::Serialize;

use crate::cli::offline::RuleOutcome;
use crate::engine::RuleResult;
use crate::k8s::reference::ObjectReference;
use crate::policy::written_name;

/// For all distinct messages together.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const NO_ROOM: &str = "the message is left out for lack of room; scan fewer objects to see it";
/// A reason can quote the object, and so differ for each.
const MAX_SKIP_REASONS: usize = 200;
const OTHER_REASONS: &str = "further reasons, which --verbose lists";

/// One rule's like results on an owner and what it owns. A rule's copies count as the rule.
#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) policy: Arc<str>,
    pub(super) rule: Arc<str>,
    pub(super) result: &'static str,
    /// Whether such an object would be denied.
    pub(super) blocks: bool,
    pub(super) objects: usize,
    /// The one that the message is about, as `Kind/name`: the owner itself, if that is among them.
    pub(super) object: Arc<str>,
    pub(super) message: Arc<str>,
}

#[derive(Default)]
pub(super) struct Findings {
    is_verbose: bool,
    /// By the owner's namespace, kind, name and `apiVersion`.
    pub(super) owners: BTreeMap<[Arc<str>; 4], Vec<Finding>>,
    /// By policy, rule and reason: how many objects, and the first.
    pub(super) skips: BTreeMap<[Arc<str>; 3], (usize, String)>,
    /// How many objects have a result.
    pub(super) objects: usize,
    totals: BTreeMap<&'static str, usize>,
    /// What could not be listed, and why.
    pub(super) unread: Vec<String>,
    texts: HashSet<Arc<str>>,
    message_bytes: usize,
}

impl Findings {
    pub(super) fn new(is_verbose: bool) -> Self {
        Self {
            is_verbose,
            ..Self::default()
        }
    }

    /// Whether such a result is listed under its owner.
    pub(super) fn lists(&self, outcome: RuleOutcome) -> bool {
        self.is_verbose || !matches!(outcome, RuleOutcome::Pass | RuleOutcome::Skip)
    }

    pub(super) fn totals(&self) -> [(&'static str, usize); 5] {
        let names = RuleOutcome::ALL.map(RuleOutcome::as_str);
        names.map(|name| (name, self.totals.get(name).copied().unwrap_or_default()))
    }

    pub(super) fn has_failures(&self) -> bool {
        self.totals.contains_key("fail") || self.totals.contains_key("error")
    }

    pub(super) fn failing_owners(&self) -> usize {
        let fails = |it: &Finding| matches!(it.result, "fail" | "error");
        self.owners
            .values()
            .filter(|it| it.iter().any(fails))
            .count()
    }

    /// For an object that no rule is run on.
    pub(super) fn pass_over(&mut self, object: &ObjectReference, reason: &str) {
        self.objects += 1;
        *self.totals.entry("skip").or_default() += 1;
        self.skip(object, ["*", "*", reason]);
    }

    pub(super) fn add(
        &mut self,
        owner: &ObjectReference,
        object: &ObjectReference,
        results: Vec<(RuleOutcome, RuleResult)>,
    ) {
        self.objects += usize::from(!results.is_empty());
        let name: Arc<str> = format!("{}/{}", object.kind, object.name).into();
        for (outcome, result) in results {
            let (policy, rule) = (result.policy.key().to_string(), written_name(&result.rule));
            *self.totals.entry(outcome.as_str()).or_default() += 1;
            if outcome == RuleOutcome::Skip {
                self.skip(object, [&policy, rule, &result.message]);
            }
            if !self.lists(outcome) {
                continue;
            }
            let key = [
                &owner.namespace,
                &owner.kind,
                &owner.name,
                &owner.api_version,
            ]
            .map(|it| self.shared(it));
            let mut all = self.owners.remove(&key).unwrap_or_default();
            let is_alike = |it: &Finding| {
                (&*it.policy, &*it.rule, it.result) == (&*policy, rule, outcome.as_str())
            };
            match all.iter_mut().find(|it| is_alike(it)) {
                Some(known) => {
                    known.objects += 1;
                    known.blocks |= result.blocks;
                    if owner.uid == object.uid {
                        (known.object, known.message) =
                            (name.clone(), self.message(&result.message));
                    }
                }
                None => all.push(Finding {
                    policy: self.shared(&policy),
                    rule: self.shared(rule),
                    result: outcome.as_str(),
                    blocks: result.blocks,
                    objects: 1,
                    object: name.clone(),
                    message: self.message(&result.message),
                }),
            }
            self.owners.insert(key, all);
        }
    }

    fn skip(&mut self, object: &ObjectReference, [policy, rule, reason]: [&str; 3]) {
        let mut key = [policy, rule, reason].map(Arc::from);
        if self.skips.len() >= MAX_SKIP_REASONS && !self.skips.contains_key(&key) {
            key = [policy, rule, OTHER_REASONS].map(Arc::from);
        }
        let first = || (0, format!("{}/{}", object.kind, object.path()));
        self.skips.entry(key).or_insert_with(first).0 += 1;
    }

    fn message(&mut self, text: &str) -> Arc<str> {
        if !self.texts.contains(text) {
            self.message_bytes += text.len();
            if self.message_bytes > MAX_MESSAGE_BYTES {
                return self.shared(NO_ROOM);
            }
        }
        self.shared(text)
    }

    fn shared(&mut self, text: &str) -> Arc<str> {
        self.texts.get(text).cloned().unwrap_or_else(|| {
            let new = Arc::<str>::from(text);
            self.texts.insert(Arc::clone(&new));
            new
        })
    }
}
