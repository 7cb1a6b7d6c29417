//! A policy's enforcing validate rules, as one ValidatingAdmissionPolicy.

use serde_json::{Value as Json, json};

use super::code::{Code, code};
use super::coverage::{Cover, RuleCover};
use super::filter::request_namespace;
use super::inputs::Host;
use super::kinds::KindSet;
use super::logic::{FALSE, TRUE, Test};
use super::reads::ReadSet;
use super::rule::{RuleTranslator, operations};
use super::source::Variables;
use super::text::Str;
use super::validation::Violation;
use super::verified_images::has_list;
use super::writes::{Conflict, MutateRule};
use super::{Translation, Translator, Untranslatable, name_of};
use crate::k8s::pod_controllers::JOB_TEMPLATE;
use crate::policy::{FailurePolicy, Selected};

/// Well within what etcd stores as one object.
const MAX_POLICY_BYTES: usize = 600_000;
/// Beside its lists of verified images.
const MAX_BYTES_BESIDE_LISTS: usize = 300_000;
/// Follows the rule's name in a denial.
const CANNOT_TELL: &str = "the API server cannot judge this object by itself, since a list in it is \
    too long or a value has an unusual form, and the policy has failurePolicy: Fail";

struct NativeRule {
    violations: Vec<Violation>,
    /// Where the rule is enforced less than the engine enforces it.
    gaps: Vec<String>,
    /// Holds at least where the rule ends its policy under `applyRules: One`.
    may_stop: Test,
}

/// `rules` are those of one policy.
pub(super) fn policy(
    rules: &[Selected],
    mutators: &[MutateRule],
    translator: &Translator,
) -> Option<Translation> {
    let (policy, host) = (rules.first()?.policy, translator.policy_host());
    let (mut covers, mut natives) = (Vec::new(), Vec::<(Selected, NativeRule)>::new());
    let (mut left_out, mut body) = (Vec::<Selected>::new(), PolicyExpressions::default());
    for &selected in rules {
        let targets = KindSet::of([selected.rule]);
        let precedes = |earlier: &Selected| {
            let mut kinds = earlier.rule.matches.kinds();
            policy.stops_at_first_rule() && kinds.any(|kind| targets.overlaps(kind))
        };
        let earlier = natives.iter().filter(|(earlier, _)| precedes(earlier));
        let is_stopped = Test::any(earlier.map(|(_, native)| native.may_stop.clone()));
        let translated = match left_out.iter().find(|earlier| precedes(earlier)) {
            Some(Selected { rule, .. }) => {
                Err(format!("under `applyRules: One` it depends on rule {}", rule.name).into())
            }
            None => rule(selected, mutators, is_stopped, &host),
        };
        let cover = match translated.and_then(|it| Ok((body.with(selected, &it.violations)?, it))) {
            Ok((longer, native)) => {
                let gaps = native.gaps.clone();
                body = longer;
                natives.push((selected, native));
                Cover::Enforced { gaps }
            }
            Err(reason) => {
                left_out.push(selected);
                let reason = reason.into_owned();
                Cover::LeftOut { reason }
            }
        };
        let rule = selected.rule.name.to_string();
        covers.push(RuleCover { rule, cover });
    }
    let variables =
        (body.variables.iter()).map(|(name, it)| json!({"name": name, "expression": it}));
    let own = json!({
        "failurePolicy": match policy.failure_policy() {
            FailurePolicy::Fail => "Fail",
            FailurePolicy::Ignore => "Ignore",
        },
        "variables": Vec::from_iter(variables),
        "validations": body.validations,
    });
    let translated = natives.iter().map(|(selected, _)| *selected);
    let translated = Vec::from_iter(translated.filter(|_| !body.validations.is_empty()));
    Some(translator.translation(policy.key(), &translated, &own, covers))
}

/// `is_stopped` holds where an earlier rule may have ended the policy.
fn rule(
    selected: Selected,
    mutators: &[MutateRule],
    is_stopped: Test,
    host: &Host,
) -> Result<NativeRule, Untranslatable> {
    let (reads, policy) = (ReadSet::default(), selected.policy);
    if has_list(selected.rule) && host.served.is_empty() {
        return Err("it needs the list of verified images that `serve` keeps".into());
    }
    let rule = RuleTranslator::new(selected, &reads, host)?;
    let applies = rule.applies()? & rule.matcher().enforces(policy, selected.rule);
    // Under `applyRules: One` a later rule asks about this one, also where a pattern has failed.
    let own_host = (host.of_rule(selected.rule)).filter(|_| !policy.stops_at_first_rule());
    let rule = RuleTranslator::new(selected, &reads, own_host.as_ref().unwrap_or(host))?;
    let (conditions, exceptions, body) = (rule.conditions()?, rule.exceptions(), rule.body()?);
    let mut gaps = Vec::from_iter(exceptions.iter().filter_map(|it| it.gap.clone()));
    let is_excepted = Test::any(exceptions.into_iter().map(|it| it.may_apply));
    let mut violations = body.violations?;
    let is_unmutated = unaffected_by_mutation(&rule, mutators, &mut gaps)?;
    let (is_judged, is_beyond) = (applies.clone() & !is_stopped, rule.is_beyond_schema());
    let bounded = |test: Test| match test {
        FALSE => FALSE,
        _ => test.unknown_if(is_beyond.clone()),
    };
    let passes = conditions.holds.clone() & !is_excepted.clone() & body.may_pass;
    let may_stop = !is_unmutated.clone() | applies & passes;
    let is_reached = is_unmutated.clone() & conditions.is_met() & !is_excepted;
    for violation in &mut violations {
        violation.holds = is_judged.clone() & bounded(is_reached.clone() & violation.holds.clone());
    }
    if policy.failure_policy() == FailurePolicy::Fail {
        let text = "its preconditions or match conditions cannot be evaluated";
        violations.push(Violation::new(
            is_judged & bounded(is_unmutated & conditions.errs),
            text,
        ));
    }
    violations.retain(|violation| violation.holds != FALSE);
    if !violations.is_empty() && violations.iter().all(|it| it.holds.surely() == FALSE) {
        return Err("the API server could never tell that it fails".into());
    }
    Ok(NativeRule {
        violations,
        gaps,
        may_stop,
    })
}

/// Where no mutate rule that the API server does not run itself can change what the rule has read.
fn unaffected_by_mutation(
    rule: &RuleTranslator,
    mutators: &[MutateRule],
    gaps: &mut Vec<String>,
) -> Result<Test, Untranslatable> {
    let (reads, operations) = (rule.scope.reads.all(), operations(rule.selected.rule));
    let place = (rule.scope.own_namespace).map_or_else(request_namespace, Str::from);
    let mut is_safe = TRUE;
    for mutator in (mutators.iter()).filter(|it| it.may_run_at(&rule.targets, &operations)) {
        let is_unseen =
            |place: &Str| (mutator.native_unless.as_ref()).map_or(TRUE, |it| place.fits_any(it));
        let may_run = mutator.may_run_in(&place, &rule.targets) & is_unseen(&place);
        let runs_in = |name: &String| {
            let place = Str::from(name.as_str());
            mutator.may_run_in(&place, &rule.targets) & is_unseen(&place) == TRUE
        };
        let is_everywhere = (rule.selected.namespaces()).is_some_and(|all| all.iter().all(runs_in));
        let may_run = Test::from(is_everywhere) | may_run;
        let name = name_of(mutator.selected);
        match mutator.conflict(&reads, &rule.scope.object()) {
            _ if may_run == FALSE => {}
            Conflict::Field(field) if may_run == TRUE => {
                let why = "and the API server sees the object before that";
                return Err(format!("{name} may mutate {field}, {why}").into());
            }
            Conflict::Field(field) => {
                gaps.push(format!("in the namespaces where {name} may mutate {field}"));
                is_safe = is_safe & !may_run;
            }
            Conflict::Parents(parents) => {
                for (path, exists) in parents {
                    // No valid object lacks these.
                    if path != "metadata" && !JOB_TEMPLATE.iter().any(|key| path.ends_with(key)) {
                        gaps.push(format!(
                            "on an object without `{path}`, which {name} may add"
                        ));
                    }
                    is_safe = is_safe & (!may_run.clone() | exists);
                }
            }
        }
    }
    Ok(is_safe)
}

/// The expressions of one native policy.
#[derive(Clone, Default)]
struct PolicyExpressions {
    variables: Variables,
    validations: Vec<Json>,
}

impl PolicyExpressions {
    fn with(&self, selected: Selected, violations: &[Violation]) -> Result<Self, Untranslatable> {
        let (mut body, name) = (self.clone(), name_of(selected));
        let fails_closed = selected.policy.failure_policy() == FailurePolicy::Fail;
        for Violation {
            holds,
            text,
            filled,
        } in violations
        {
            let denies = if fails_closed {
                holds.possibly()
            } else {
                holds.surely()
            };
            // The `!` also shows the server's type check that this is a boolean.
            let expression = body.variables.finish(&format!("!({denies})"))?;
            let text = if text.trim().is_empty() {
                "validation failed"
            } else {
                text
            };
            // The API server takes only one line.
            let message = Vec::from_iter(format!("{name}: {text}").split_whitespace()).join(" ");
            let start = Code::string(&format!("{name}: "));
            let mut computed = (filled.as_ref())
                .map(|text| code!(r"({start} + string({})).replace('\n', ' ')", text.split().0));
            if denies != holds.surely() {
                let known = computed.unwrap_or_else(|| Code::string(&message));
                let unknown = Code::string(&format!("{name}: {CANNOT_TELL}"));
                computed = Some(holds.surely().pick(known, unknown));
            }
            let mut longer = body.variables.clone();
            let computed = computed.and_then(|it| longer.finish(&code!("string({it})")).ok());
            if computed.is_some() {
                body.variables = longer;
            }
            let mut validation = json!({"expression": expression, "reason": "Forbidden"});
            json_patch::merge(
                &mut validation,
                &json!({"message": message, "messageExpression": computed}),
            );
            body.validations.push(validation);
        }
        let variables = body.variables.iter().map(|(_, source)| source.len());
        let validations = body.validations.iter().map(|it| it.to_string().len());
        let limit = match selected.policy.rules().iter().any(has_list) {
            true => MAX_BYTES_BESIDE_LISTS,
            false => MAX_POLICY_BYTES,
        };
        match variables.chain(validations).sum::<usize>() > limit {
            true => Err("its policy is too large for one native policy".into()),
            false => Ok(body),
        }
    }
}
