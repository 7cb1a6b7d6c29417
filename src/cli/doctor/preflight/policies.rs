//! How kubegate would run each of the cluster's rules.

use serde::Serialize;
use serde_json::Value;

use super::{InstallFlags, or_unread};
use crate::admission::policies::ExceptionScope;
use crate::cli::doctor::stored;
use crate::cluster::api::Api;
use crate::controllers::migration::compatibility;
use crate::k8s::attributes::Operation;
use crate::k8s::pointer::text;
use crate::policy::{
    self, Compiled, Diagnostic, Endpoint, GlobalEntry, GlobalSource, KindSelector, Mutation,
    Options, Phase, Policy, PolicyKind, Rule,
};

const OWN_RIGHTS: &str =
    "it asks the API server with kubegate's rights, not Kyverno's; grant more with extraRules";

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Support {
    #[default]
    WillRun,
    Differs,
    CannotRun,
    NotSelected,
}

/// A rule, or a whole document that has none.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RuleSupport {
    pub(super) kind: String,
    pub(super) policy: String,
    pub(super) rule: String,
    #[serde(rename = "fate")]
    pub(super) support: Support,
    /// The writes that it would deny because it cannot run.
    pub(super) denies: Option<String>,
    pub(super) mutates: bool,
    /// Whether it can deny or mutate a write.
    #[serde(skip)]
    pub(super) intervenes: bool,
    pub(super) notes: Vec<String>,
}

impl RuleSupport {
    fn of(document: &Value, support: Support, notes: Vec<String>) -> Self {
        let parts = ["/metadata/namespace", "/metadata/name"].map(|part| text(document, part));
        Self {
            kind: text(document, "/kind").to_owned(),
            policy: parts.join("/").trim_start_matches('/').to_owned(),
            support,
            notes,
            ..Self::default()
        }
    }

    /// For an entry. A reference can be built from variables, so the policy's text is searched.
    fn note_reader(&mut self, policy: &Value) {
        let spec = policy.get("spec").map(Value::to_string).unwrap_or_default();
        let reads = ["globalReference", "globalContext."]
            .iter()
            .any(|it| spec.contains(it));
        if self.support == Support::CannotRun && reads && spec.contains(&self.policy) {
            self.denies = Some("writes under the rules that read it".to_owned());
        }
    }

    pub(super) fn title(&self) -> String {
        let title = format!("{} {}/{}", self.kind, self.policy, self.rule);
        title.trim_end_matches('/').to_owned()
    }
}

pub(super) async fn survey(
    api: &Api,
    flags: &InstallFlags,
    exceptions: &ExceptionScope,
    unread: &mut Vec<String>,
) -> Vec<RuleSupport> {
    let mut read = async |group: &str, plural: &str| {
        let found = stored::custom(api, group, plural).await;
        or_unread(found, &format!("{plural}.{group}"), unread)
    };
    let entries = read(GlobalEntry::ALL.group, GlobalEntry::ALL.resource).await;
    let mut rows = Vec::from_iter(entries.iter().map(|entry| entry_row(entry, flags)));
    for kind in PolicyKind::ALL {
        for document in read(kind.group(), kind.plural()).await {
            let own = rows_of(&document, flags, exceptions);
            if own.iter().any(|row| row.intervenes) {
                rows.iter_mut()
                    .take(entries.len())
                    .for_each(|entry| entry.note_reader(&document));
            }
            rows.extend(own);
        }
    }
    rows
}

fn entry_row(document: &Value, flags: &InstallFlags) -> RuleSupport {
    let options = Options {
        allowed_calls: flags.allowed_calls.clone(),
        ..Options::default()
    };
    let is_allowed = |url: &str| {
        url::Url::parse(url)
            .is_ok_and(|url| flags.allowed_services.iter().any(|it| it.covers(&url)))
    };
    let (support, notes) = match GlobalEntry::compile(document, &options) {
        Err(problems) => (Support::CannotRun, problems),
        Ok(entry) => match &entry.source {
            _ if !entry.warnings.is_empty() => (Support::CannotRun, entry.warnings),
            GlobalSource::Service(call) if !is_allowed(&call.url) => {
                let note = "it calls a service that --allow-service-url does not allow";
                (Support::CannotRun, vec![note.to_owned()])
            }
            GlobalSource::Service(_) => (Support::WillRun, Vec::new()),
            _ => (Support::Differs, vec![OWN_RIGHTS.to_owned()]),
        },
    };
    RuleSupport::of(document, support, notes)
}

fn rows_of(
    document: &Value,
    flags: &InstallFlags,
    exceptions: &ExceptionScope,
) -> Vec<RuleSupport> {
    if !flags.selector.takes(document) {
        return vec![RuleSupport::of(document, Support::NotSelected, Vec::new())];
    }
    let options = Options {
        allowed_calls: flags.allowed_calls.clone(),
        ..Options::default()
    };
    let compiled = policy::compile(document, &options);
    match &compiled {
        Compiled::Policy(policy) if !policy.rules().is_empty() => {
            let row = |rule| rule_row(document, &compiled, policy, rule, flags);
            // An autogen rule is listed only if it would deny writes.
            let is_shown = |(rule, row): &(&Rule, RuleSupport)| {
                rule.pod_template.is_empty() || row.denies.is_some()
            };
            let rows = policy.rules().iter().map(|rule| (rule, row(rule)));
            rows.filter(is_shown).map(|(_, row)| row).collect()
        }
        _ => {
            let problems = Vec::from_iter(compiled.problems().iter().map(describe));
            vec![match exceptions.ignores(&compiled) {
                Some(note) => RuleSupport::of(document, Support::Differs, vec![note]),
                None if problems.is_empty() => {
                    RuleSupport::of(document, Support::WillRun, problems)
                }
                None => RuleSupport::of(document, Support::CannotRun, problems),
            }]
        }
    }
}

fn rule_row(
    document: &Value,
    compiled: &Compiled,
    policy: &Policy,
    rule: &Rule,
    flags: &InstallFlags,
) -> RuleSupport {
    let named = |support, notes| RuleSupport {
        rule: rule.name.to_string(),
        ..RuleSupport::of(document, support, notes)
    };
    if let Some(obstacle) = compatibility::obstacle(policy, rule, &flags.allowed_services) {
        return RuleSupport {
            denies: obstacle.denies,
            ..named(Support::CannotRun, vec![obstacle.reason])
        };
    }
    let is_own = |found: &&Diagnostic| found.rule.as_deref().is_none_or(|name| *name == *rule.name);
    let mut notes = differences(document, policy, rule, flags);
    let problems = compiled.problems().iter().filter(is_own);
    notes.extend(problems.map(|found| format!("its policy is not Ready: {}", describe(found))));
    let support = match notes.is_empty() {
        true => Support::WillRun,
        false => Support::Differs,
    };
    if rule.phase == Phase::Background {
        notes.push("it starts when Kyverno's controller stops; `kubegate background plan` shows what it would write".to_owned());
    }
    // Warnings are about fields that Kyverno ignores too, so they are no difference.
    notes.extend(compiled.warnings().iter().filter(is_own).map(describe));
    RuleSupport {
        mutates: policy.admission() && rule.phase == Phase::Mutate,
        intervenes: policy.admission() && policy.can_intervene(rule),
        ..named(support, notes)
    }
}

/// The differences from Kyverno that show in the rule itself.
fn differences(
    document: &Value,
    policy: &Policy,
    rule: &Rule,
    flags: &InstallFlags,
) -> Vec<String> {
    let mut found = Vec::new();
    let is_cel = policy.key().kind.is_cel();
    let spec = document.get("spec").filter(|_| is_cel);
    let spec = spec.map(Value::to_string).unwrap_or_default();
    let calls = |names: &[&str]| names.iter().any(|name| spec.contains(name));
    let mut asks_server = calls(&["resource.Get(", "resource.List(", "resource.Post("]);
    let mut asks_service = calls(&["http.Get(", "http.Post(", "http.Client("]);
    for call in compatibility::api_calls(rule) {
        match compatibility::barred_service(call, &flags.allowed_services) {
            Some(barred) => found.push(format!("{barred}, so the call gives its default")),
            None if matches!(call.endpoint, Endpoint::ApiServer(_)) => asks_server = true,
            None => asks_service = true,
        }
    }
    let has_json_patch = |rule: &Rule| rule.body.mutation().is_some_and(Mutation::has_json_patch);
    let is_copied = |rule: &Rule| {
        let mut copies = (policy.rules().iter()).filter(|copy| !copy.pod_template.is_empty());
        copies.any(|copy| copy.name.ends_with(&*rule.name))
    };
    let updates_secrets = rule.matches.filters.iter().any(|filter| {
        let is_secret = |kind: &KindSelector| matches!(kind.name(), Some("Secret" | "secrets"));
        filter.kinds.iter().any(is_secret) && filter.operations != [Operation::Create]
    });
    let native = ["validatingAdmissionPolicy", "mutatingAdmissionPolicy"]
        .map(|key| document.pointer(&format!("/spec/autogen/{key}/enabled")));
    let cases = [
        (asks_server, OWN_RIGHTS),
        (
            asks_server && policy.key().namespace.is_some(),
            "its lookups reach only its own namespace",
        ),
        (
            asks_service,
            "it reaches only services under --allow-service-url, and sends them no token of kubegate's",
        ),
        (
            policy.rules().iter().any(has_json_patch) && is_copied(rule),
            "it also runs on Pod controllers, which a JSON patch in the policy prevents in Kyverno",
        ),
        (
            updates_secrets && rule.phase != Phase::Background,
            "kubegate may not read Secrets, so the proxy refuses their updates and deletes until extraRules grants that",
        ),
        (
            native.contains(&Some(&Value::Bool(true))),
            "no native admission policy is generated for `autogen`; the backstop makes its own",
        ),
    ];
    let holding = cases.into_iter().filter(|(holds, _)| *holds);
    found.extend(holding.map(|(_, note)| note.to_owned()));
    found
}

fn describe(diagnostic: &Diagnostic) -> String {
    format!("{}: {}", diagnostic.field, diagnostic.message)
}
