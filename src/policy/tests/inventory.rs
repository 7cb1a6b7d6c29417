//! No field is accepted and then ignored in silence.
//!
//! The compiler tells which fields a map accepts when it is given an unknown one. Each of them must
//! be read, or be refused, or have its reason in the docs.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

/// Setting one of these is a problem of the policy.
const REFUSED: [&str; 2] = ["tuf", "repository"];
const UNKNOWN: &str = "zzzzzzzzzzzz";

/// The last part of each name in the first column of the docs' table.
fn without_effect() -> BTreeSet<&'static str> {
    let docs = include_str!("../../../docs/compatibility.md");
    let (_, section) = docs.split_once("## Fields with no effect").unwrap();
    let rows = section.lines().take_while(|line| !line.starts_with('#'));
    let cells = rows.filter_map(|row| row.split('|').nth(1));
    let names = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    names.filter_map(|name| name.rsplit('.').next()).collect()
}

fn maps(value: &Value, pointer: String, found: &mut Vec<String>) {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        maps(item, format!("{pointer}/{index}"), found);
    }
    if let Some(fields) = value.as_object() {
        (fields.iter()).for_each(|(key, field)| maps(field, format!("{pointer}/{key}"), found));
        found.push(pointer);
    }
}

/// A map in a sample.
struct Place<'d>(&'d Value, String);

impl Place<'_> {
    fn problems_with(&self, field: &str, value: Value) -> Vec<Diagnostic> {
        let mut document = self.0.clone();
        document.pointer_mut(&self.1).unwrap()[field] = value;
        compile(&document, &Options::default()).problems().to_vec()
    }

    /// `None` for a map whose keys are the author's.
    fn accepted(&self) -> Option<Vec<String>> {
        let problems = self.problems_with(UNKNOWN, json!("a"));
        let message = &problems
            .iter()
            .find(|it| it.message.starts_with("unknown field"))?
            .message;
        let (_, names) = message.split_once("one of").unwrap();
        Some(
            names
                .trim_start_matches([':', ' '])
                .split(", ")
                .map(str::to_owned)
                .collect(),
        )
    }

    fn sets(&self, field: &str) -> bool {
        self.0.pointer(&self.1).unwrap().get(field).is_some()
    }

    /// What is never looked at cannot be found wrong.
    fn reads(&self, field: &str) -> bool {
        let mut wrong = [json!([[1]]), json!("{{ ( }}")].into_iter();
        self.sets(field) && wrong.any(|value| !self.problems_with(field, value).is_empty())
    }

    fn refuses(&self, field: &str) -> bool {
        let problems = self.problems_with(field, json!({"enabled": true}));
        problems
            .iter()
            .any(|it| it.message.starts_with("kubegate cannot"))
    }
}

#[test]
fn every_accepted_field_is_read_or_refused_or_documented_to_have_no_effect() {
    let samples = yaml::parse(include_str!("inventory.yaml")).unwrap();
    let mut sorts: BTreeMap<Vec<String>, Vec<Place>> = BTreeMap::new();
    for document in samples.as_array().unwrap() {
        assert_eq!(compile(document, &Options::default()).problems(), []);
        let mut pointers = Vec::new();
        maps(&document["spec"], "/spec".to_owned(), &mut pointers);
        for place in pointers.into_iter().map(|pointer| Place(document, pointer)) {
            if let Some(accepted) = place.accepted() {
                sorts.entry(accepted).or_default().push(place);
            }
        }
    }
    let (mut idle, mut refused) = (BTreeSet::new(), BTreeSet::new());
    for (fields, places) in &sorts {
        for field in fields.iter().map(String::as_str) {
            if REFUSED.contains(&field) && places.iter().any(|place| place.refuses(field)) {
                refused.insert(field);
            } else if !places.iter().any(|place| place.reads(field)) {
                idle.insert(field);
            }
        }
    }
    assert_eq!(refused, BTreeSet::from(REFUSED));
    assert_eq!(
        idle,
        without_effect(),
        "set a field that is honoured in inventory.yaml"
    );
}

#[test]
fn a_part_that_another_would_silence_breaks_its_rule() {
    let patches = "patchStrategicMerge: {a: b}, patchesJson6902: '[]'";
    let beside = "{any: [{resources: {kinds: [Pod]}}], resources: {kinds: [Service]}}";
    for (rule, field) in [
        (
            "validate: {deny: {}, pattern: {a: 1}}".to_owned(),
            "validate.pattern",
        ),
        (
            "validate: {pattern: {a: 1}, assert: {object: {}}}".into(),
            "validate.assert",
        ),
        (
            "validate: {foreach: [{list: request, pattern: {a: 1}, anyPattern: [{}]}]}".into(),
            "validate.foreach[0].anyPattern",
        ),
        (format!("mutate: {{{patches}}}"), "mutate.patchesJson6902"),
        (
            "mutate: {patchesJson6902: '[]', foreach: [{list: request, patchesJson6902: '[]'}]}"
                .into(),
            "mutate",
        ),
        (
            "celPreconditions: [{name: a, expression: 'false'}]".into(),
            "celPreconditions",
        ),
        (format!("match: {beside}"), "match"),
        (
            "match: {any: [{resources: {kinds: [Pod]}}], all: [{resources: {names: [a]}}]}".into(),
            "match",
        ),
        (format!("exclude: {beside}"), "exclude"),
    ] {
        let Compiled::Policy(policy) = compile(&document("{}", &rule), &Options::default()) else {
            panic!("{rule}");
        };
        let place = format!("spec.rules[0].{field}: ");
        assert!(
            policy.rules()[0]
                .body
                .unrunnable_reason()
                .is_some_and(|reason| reason.starts_with(&place)),
            "{rule}"
        );
    }
}

#[test]
fn what_cannot_change_a_verdict_gets_a_warning() {
    let warned = |document: &Value, text: &str| {
        let compiled = compile(document, &Options::default());
        assert_eq!(compiled.problems(), []);
        let warnings = lines(compiled.warnings());
        assert!(
            matches!(&*warnings, [only] if only.contains(text)),
            "{warnings:?}"
        );
    };
    let call = "context: [{name: a, apiCall: {urlPath: /api, data: [{key: a, value: b}]}}]";
    warned(&document("{}", call), "sent only with `method: POST`");
    let mut labelled = document("{}", "{}");
    labelled["metadata"]["labels"] = json!({"cleanup.kyverno.io/ttl": "1h"});
    warned(&labelled, "stays in force past its TTL");
    let mut annotated = document("{}", "match: {resources: {kinds: [Pod], names: [a]}}");
    annotated["metadata"]["annotations"] =
        json!({"pod-policies.kyverno.io/autogen-controllers": "Job"});
    warned(&annotated, "no rule is copied");
    let mut picky = yaml::parse(include_str!("inventory.yaml")).unwrap()[2].take();
    picky["spec"]["autogen"]["podControllers"]["controllers"] = json!(["jobs"]);
    warned(&picky, "is not copied");
}
