//! One compiled rule.

use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::action::{Action, Actions};
use super::background::Background;
use super::condition::Conditions;
use super::context::{ContextEntry, ImageExtractor, declared_names};
use super::filter::{FilterRole, Filters};
use super::images::{ImageVerification, PerImage, source_digest};
use super::kind::{Phase, RuleBody};
use super::mutation::Mutation;
use super::reader::{Node, PolicyReader, RuleNotes};
use super::target::KindSelector;
use super::validation::Check;
use super::variables::{RuleMessage, Tree, for_each_string};
use crate::k8s::attributes::{Operation, Target};

const FIELDS: [&str; 13] = [
    "name",
    "match",
    "exclude",
    "context",
    "preconditions",
    "celPreconditions",
    "validate",
    "mutate",
    "generate",
    "verifyImages",
    "imageExtractors",
    "reportProperties",
    "skipBackgroundRequests",
];

/// How many of a rule's faults go into each of its errors. Its policy's status has them all.
const MAX_FAULTS_SHOWN: usize = 3;

pub(crate) struct Rule {
    pub(crate) name: Arc<str>,
    /// The name of the rule that it is a copy of, or else its own.
    pub(crate) original: Arc<str>,
    /// A copy of `body.phase()`.
    pub(crate) phase: Phase,
    pub(crate) matches: Filters,
    pub(crate) excludes: Filters,
    pub(crate) actions: Actions,
    pub(crate) context: Vec<ContextEntry>,
    pub(crate) image_extractors: Vec<ImageExtractor>,
    pub(crate) preconditions: Conditions,
    pub(crate) body: RuleBody,
    pub(crate) background: Background,
    pub(crate) report_properties: Vec<(String, RuleMessage)>,
    /// The path of the Pod template in a rule generated for controllers; otherwise empty.
    pub(crate) pod_template: Vec<String>,
    /// Whether a variable may read `request.roles` or `request.clusterRoles`.
    pub(crate) reads_roles: bool,
    /// Whether its `match` or a variable asks who writes.
    pub(crate) reads_user: bool,
    /// Why one of its API calls, which has no `default`, is sure to be refused.
    pub(crate) barred_call: Option<String>,
    /// Made once, so that a pass allocates nothing.
    pub(crate) pass_message: Arc<str>,
    /// Of a rule that verifies images: a digest of the text that says how.
    pub(crate) image_source: Box<str>,
    pub(super) per_image: OnceLock<Result<Box<PerImage>, &'static str>>,
}

impl Rule {
    /// Whether it has triggers, and no watch shows all that it needs to know of any write of theirs.
    pub(crate) fn needs_request(&self) -> bool {
        let is_subresource = KindSelector::is_subresource_only;
        self.body.has_triggers()
            && (self.background.reads_user
                || self.matches.kinds().next().is_some()
                    && self.matches.kinds().all(is_subresource))
    }

    /// Whether some request fires it by way of the proxy or the webhook. Watches may fire it too.
    pub(crate) fn takes_requests(&self) -> bool {
        self.body.has_triggers()
            && self.background.fires_on_write
            && (self.background.reads_user
                || self.matches.kinds().any(KindSelector::names_subresource))
    }

    /// Whether a request to `target` is one of those.
    pub(crate) fn takes_request(&self, target: &Target) -> bool {
        let is_listed =
            (self.matches.filters.iter()).any(|it| it.operations.contains(&target.operation));
        let takes = |kind: &KindSelector| {
            let is_unwatched = self.background.reads_user || kind.is_subresource_only();
            match target.operation {
                // A watch shows the update of a subresource as that of its object.
                Operation::Update => is_unwatched,
                Operation::Create => is_unwatched || !target.subresource.is_empty(),
                Operation::Delete => is_unwatched && is_listed,
                Operation::Connect => kind.is_subresource_only() || is_listed,
            }
        };
        self.takes_requests()
            && (self.matches.kinds()).any(|kind| kind.selects(target) && takes(kind))
    }

    /// Its context entries, at any depth of `foreach`.
    pub(crate) fn context_entries(&self) -> impl Iterator<Item = &ContextEntry> {
        let loops = self.body.loops().into_iter();
        let targets = self.body.existing_mutation().into_iter();
        self.context
            .iter()
            .chain(
                targets
                    .flat_map(|it| it.targets())
                    .flat_map(|it| &it.context),
            )
            .chain(loops.flat_map(|(each, _)| &each.context))
    }

    /// How `matches` and `excludes` are tested. For a cleanup, as for an exception, a Namespace's own
    /// labels count, or a `namespaceSelector` could not spare one.
    pub(crate) fn filter_roles(&self) -> [FilterRole; 2] {
        match self.body.cleanup() {
            Some(_) => [FilterRole::Exception; 2],
            None => [FilterRole::Match, FilterRole::Exclude],
        }
    }

    /// Whether some object in the namespace may match it.
    pub(crate) fn may_match_in(&self, name: &str, namespace: &Value) -> bool {
        self.matches.holds_in(name, namespace, false)
            && !self.excludes.holds_in(name, namespace, true)
    }

    pub(crate) fn runs_on_deletion(&self) -> bool {
        // A validation's preconditions can still raise an error, which must be reported.
        !self.body.ignores_deletion()
            || self.body.validation().is_some() && !self.preconditions.is_empty()
    }

    /// The rule for its `mutateDigest`, if it has that. `read` compiles this rule once more.
    pub(super) fn pinning(&self, read: impl FnOnce() -> Self) -> Option<Self> {
        self.body.image_verification().filter(|it| it.pins())?;
        let copy = read();
        Some(Self {
            phase: Phase::Mutate,
            body: copy.body.into_pinning()?,
            report_properties: Vec::new(),
            ..copy
        })
    }

    /// A rule with no context or preconditions. A CEL policy keeps those in its body.
    pub(super) fn new(name: &str, matches: Filters, excludes: Filters, body: RuleBody) -> Self {
        Self {
            name: name.into(),
            original: name.into(),
            phase: body.phase(),
            matches,
            excludes,
            actions: Actions::default(),
            context: Vec::new(),
            image_extractors: Vec::new(),
            preconditions: Conditions::default(),
            body,
            background: Background::default(),
            report_properties: Vec::new(),
            pod_template: Vec::new(),
            reads_roles: false,
            reads_user: false,
            barred_call: None,
            pass_message: "success".into(),
            image_source: Box::default(),
            per_image: OnceLock::new(),
        }
    }
}

impl PolicyReader {
    /// Why the rule just read cannot run, if it cannot. `inherited` are the faults of its policy.
    pub(super) fn take_faults(&mut self, inherited: &[String]) -> Option<String> {
        let own = std::mem::take(&mut self.rule.faults);
        let shown = own.iter().chain(inherited).take(MAX_FAULTS_SHOWN);
        Some(Vec::from_iter(shown.cloned()).join("; ")).filter(|reason| !reason.is_empty())
    }

    /// Compiles a rule. `inherited` are faults of the policy that no rule can run with.
    pub(super) fn as_rule(
        &mut self,
        node: &Node,
        pod_template: &[String],
        inherited: &[String],
    ) -> Rule {
        let name = node.value.get("name").and_then(Value::as_str);
        self.rule = RuleNotes {
            name: name.map(str::to_owned),
            pod_template: pod_template.to_vec(),
            has_targets: has_targets(node),
            ..RuleNotes::default()
        };
        declared_names(node.value, &mut self.rule.context_names);
        self.fields(node, &FIELDS);
        self.required_text(node, "name");
        self.flag(node, "skipBackgroundRequests");
        let (matches, names_kinds) = self.matches(node);
        let excludes = self.excludes(node);
        let context = self.context(node);
        let image_extractors = self.image_extractors(node);
        let preconditions = self.conditions(node, "preconditions");
        let actions = self.rule_actions(node);
        let report_properties = self.report_properties(node);
        let body = self.body(node);
        self.check_rule(node, &matches);

        let body = match (body, self.take_faults(inherited)) {
            (Some(body), None) => body,
            (_, reason) => unrunnable(node, reason.unwrap_or_default(), names_kinds),
        };
        let background = match body.phase() {
            Phase::Background => self.take_background(node, [&matches, &excludes]),
            Phase::Mutate | Phase::Validate => Background::default(),
        };
        let (name, notes) = (name.unwrap_or(&node.path), std::mem::take(&mut self.rule));
        Rule {
            actions,
            context,
            image_extractors,
            preconditions,
            background,
            report_properties,
            pod_template: notes.pod_template,
            reads_roles: notes.reads_roles,
            reads_user: notes.reads_user,
            barred_call: notes.barred_call,
            pass_message: pass_message(name, &body).into(),
            image_source: source_digest(&body, node.value),
            ..Rule::new(name, matches, excludes, body)
        }
    }

    /// The rule's `match`, and whether it names any kind. One that cannot be read widens to all of
    /// the kinds that it mentions, or else to everything.
    fn matches(&mut self, rule: &Node) -> (Filters, bool) {
        let read = |reader: &mut Self| {
            let found = reader.required(rule, "match")?;
            Some(reader.as_filters(&found, FilterRole::Match))
        };
        if let (Some(filters), true) = self.checked(read) {
            return (filters, true);
        }
        let mut kinds = Vec::new();
        mentioned_kinds(rule.value.get("match").unwrap_or(&Value::Null), &mut kinds);
        let names_kinds = !kinds.is_empty();
        kinds.extend(KindSelector::parse("*").filter(|_| !names_kinds));
        (Filters::of_kinds(kinds), names_kinds)
    }

    /// An `exclude` that cannot be read excludes nothing.
    fn excludes(&mut self, rule: &Node) -> Filters {
        let read =
            |reader: &mut Self| Some(reader.as_filters(&rule.get("exclude")?, FilterRole::Exclude));
        let (filters, is_sound) = self.checked(read);
        filters.filter(|_| is_sound).unwrap_or_default()
    }

    fn rule_actions(&mut self, rule: &Node) -> Actions {
        let read = |validate| self.actions(&validate, "failureAction");
        let mut actions = rule.get("validate").map(read).unwrap_or_default();
        let verified = self.each(rule, "verifyImages", |reader, item| {
            Some(reader.action(item, "failureAction"))
        });
        // An entry with no action has its policy's, which may be Enforce.
        let rank = |it: &Option<Action>| (*it == Some(Action::Enforce), it.is_none());
        actions.action = (actions.action).or(verified.into_iter().max_by_key(rank).flatten());
        actions
    }

    fn report_properties(&mut self, rule: &Node) -> Vec<(String, RuleMessage)> {
        let parent = rule.get("reportProperties");
        (self.entries(rule, "reportProperties").into_iter())
            .filter_map(|(name, _)| Some((name.to_owned(), self.message(parent.as_ref()?, name)?)))
            .collect()
    }

    fn body(&mut self, rule: &Node) -> Option<RuleBody> {
        if let Some(found) = rule.filled("celPreconditions")
            && rule.value.pointer("/validate/cel").is_none()
        {
            let message = "celPrecondition can only be used with validate.cel; use `preconditions`";
            self.broken(&found.path, message);
        }
        // The API server defaults `allowExistingViolations` into an empty `validate: {}`.
        let is_written = |node: &Node| {
            let fields = node.value.as_object();
            fields.is_none_or(|all| all.keys().any(|key| key != "allowExistingViolations"))
        };
        let validate = rule.get("validate").filter(is_written);
        if rule.filled("verifyImages").is_some() {
            if (validate
                .or(rule.filled("mutate"))
                .or(rule.filled("generate")))
            .is_some()
            {
                let message = "a rule does one thing; give `verifyImages` a rule of its own";
                return self.invalid(rule, message);
            }
            let entries = self.each(rule, "verifyImages", Self::as_image_entry);
            return Some(RuleBody::VerifyImages(ImageVerification::Entries(entries)));
        }
        if let Some(generate) = rule.filled("generate") {
            if validate.is_some() || rule.filled("mutate").is_some() {
                let message = "a rule does one thing; give `generate` a rule of its own";
                return self.invalid(rule, message);
            }
            return self.as_generation(rule, &generate).map(RuleBody::Generate);
        }
        match (validate, rule.filled("mutate")) {
            (Some(validate), None) => self.as_validation(rule, &validate).map(RuleBody::Validate),
            (None, Some(mutate)) if self.rule.has_targets => {
                (self.as_existing_mutation(&mutate)).map(RuleBody::MutateExisting)
            }
            (None, Some(mutate)) => {
                let mutation = self.as_mutation(&mutate)?;
                let whole = ["context", "preconditions"].map(|key| rule.value.get(key).cloned());
                let expanded_first = Tree::unchecked(&Value::from_iter(whole)).filter(|tree| {
                    tree.template.as_literal().is_none()
                        && !matches!(mutation, Mutation::ForEach(_))
                });
                Some(RuleBody::Mutate {
                    mutation,
                    expanded_first,
                })
            }
            (Some(_), Some(_)) => self.invalid(
                rule,
                "a rule does one thing; split `mutate` and `validate` into two rules",
            ),
            (None, None) => self.missing(
                rule,
                "no operation defined in the rule; add `validate`, `mutate`, `generate` or `verifyImages`",
            ),
        }
    }
}

fn has_targets(rule: &Node) -> bool {
    (rule.get("mutate")).is_some_and(|it| it.filled("targets").is_some())
}

/// Stands in for a rule that cannot be compiled, going by the keys that it has.
fn unrunnable(rule: &Node, reason: String, names_kinds: bool) -> RuleBody {
    let (validate, mutate) = (rule.get("validate"), rule.filled("mutate"));
    let is_background = has_targets(rule) || rule.filled("generate").is_some();
    let mutates = mutate.is_some() && !is_background;
    let check = |key| validate.as_ref()?.get(key);
    let asserted = check("assert").and_then(|tree| tree.value.as_object());
    let of_new_object = ["pattern", "anyPattern", "podSecurity", "manifests"];
    RuleBody::Unrunnable {
        reason,
        phase: if is_background {
            Phase::Background
        } else if mutates {
            Phase::Mutate
        } else {
            Phase::Validate
        },
        may_block: names_kinds && !is_background,
        ignores_deletion: mutates
            || rule.filled("verifyImages").is_some()
            || of_new_object.into_iter().any(|key| check(key).is_some())
            || asserted.is_some_and(|tree| tree.keys().eq(["object"])),
    }
}

fn mentioned_kinds(value: &Value, kinds: &mut Vec<KindSelector>) {
    for (key, field) in value.as_object().into_iter().flatten() {
        if key == "kinds" || key == "kind" && value.get("name").is_none() {
            for_each_string(field, &mut |text| {
                kinds.extend(KindSelector::parse(text).filter(|_| !text.contains("{{")));
            });
        } else {
            mentioned_kinds(field, kinds);
        }
    }
    for item in value.as_array().into_iter().flatten() {
        mentioned_kinds(item, kinds);
    }
}

/// Kyverno words it differently for each check.
fn pass_message(name: &str, body: &RuleBody) -> String {
    match body.validation().map(|validation| &validation.check) {
        Some(Check::ForEach(_)) => "rule passed".to_owned(),
        Some(Check::Manifests(_)) => "manifest verification succeeded".to_owned(),
        Some(Check::PodSecurity(_) | Check::Cel(_) | Check::Assert(_)) => {
            format!("Validation rule '{name}' passed.")
        }
        _ => format!("validation rule '{name}' passed."),
    }
}
