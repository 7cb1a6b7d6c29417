use super::*;
use crate::k8s::documents::{self, InputError};

fn load(documents: &[Value]) -> Result<Vec<Compiled>, InputError> {
    let text: Vec<String> = documents.iter().map(Value::to_string).collect();
    let parsed = documents::parse(
        "p.yaml",
        format!("---\n{}", text.join("\n---\n")).as_bytes(),
    )
    .unwrap();
    compile_documents(&parsed, &Options::default())
}

fn typed(api_version: Option<&str>, kind: &str) -> Value {
    let mut document = document("{}", "{}");
    (document["apiVersion"], document["kind"]) = (api_version.into(), kind.into());
    document
}

#[test]
fn other_documents_are_passed_over() {
    let others = [
        typed(Some("v1"), "ConfigMap"),
        typed(Some("config.kio.kasten.io/v1alpha1"), "Policy"),
        typed(Some("cli.kyverno.io/v1alpha1"), "Test"),
    ];
    let loaded = load(
        &[
            others.as_slice(),
            &[typed(Some("kyverno.io/v2beta1"), "Policy")],
        ]
        .concat(),
    )
    .unwrap();
    assert_eq!(
        loaded
            .iter()
            .map(|found| found.key().to_string())
            .collect::<Vec<_>>(),
        ["default/p"]
    );
}

#[test]
fn every_problem_is_listed_with_its_origin() {
    let documents = [
        (
            document("{}", "validate: {patern: {}}"),
            "did you mean `pattern`?",
        ),
        (
            document("{}", "{}"),
            "ClusterPolicy p is also defined at p.yaml:",
        ),
        (
            typed(None, "ClusterPolicy"),
            "has no apiVersion; add `apiVersion: kyverno.io/v1`",
        ),
        (
            typed(Some("kyverno/v1"), "ClusterPolicy"),
            "did you mean `kyverno.io/v1`?",
        ),
        (
            typed(Some("kyverno.io/v1"), "Clusterpolicy"),
            "did you mean `ClusterPolicy`?",
        ),
    ];
    let error = load(&documents.clone().map(|(document, _)| document))
        .err()
        .unwrap()
        .to_string();
    assert_eq!(error.lines().count(), documents.len(), "{error}");
    for (line, (_, expected)) in error.lines().zip(documents) {
        assert!(
            line.starts_with("p.yaml:") && line.contains(expected),
            "{line}"
        );
    }
}

#[test]
fn a_file_that_asks_for_impossible_scans_loads_without_them() {
    let loaded = load(&[document("{}", "match: {resources: {kinds: [Pod/exec]}}")]).unwrap();
    assert!(matches!(&loaded[0], Compiled::Policy(policy) if !policy.background()));
    assert!(lines(loaded[0].warnings())[0].contains("set spec.background to false"));
}

#[test]
fn an_entry_among_the_policies_is_refused_with_its_place() {
    let text = b"{apiVersion: kyverno.io/v2, kind: GlobalContextEntry, metadata: {name: e}}";
    let parsed = documents::parse("p.yaml", &[b"---\n", &text[..]].concat()).unwrap();
    let InputError(message) = crate::policy::refuse_global_entries(&parsed).unwrap_err();
    assert!(message.starts_with("p.yaml") && message.contains("apply it to the cluster"));
}
