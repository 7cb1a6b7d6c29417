//! What generate and mutate-existing rules compile to, and what is refused.

use super::checks::assert_table;
use super::*;

const MAP: &str = "apiVersion: v1, kind: ConfigMap, name: a, namespace: a";
const PATCH: &str = "patchStrategicMerge: {a: b}";

fn policy(spec: &str, rule: &str) -> Arc<Policy> {
    match compile(&document(spec, rule), &Options::default()) {
        Compiled::Policy(policy) => policy,
        Compiled::Exception(_) => panic!("{rule}"),
    }
}

#[test]
fn access_has_every_kind_that_a_rule_spells_out() {
    let access = |rule: &str| {
        let line = |it: &BackgroundAccess| {
            let (namespace, verbs) = (it.namespace.as_deref().unwrap_or("*"), it.verbs.join(","));
            format!(
                "{} {}/{} {namespace} {verbs}",
                it.api_version, it.kind, it.subresource
            )
        };
        let policy = policy("{}", rule);
        assert_eq!((policy.rules().len(), &*policy.problems), (1, &[][..]));
        Vec::from_iter(policy.rules()[0].background.access.iter().map(line))
    };
    assert_eq!(
        access(&format!(
            "generate: {{{MAP}, clone: {{namespace: b, name: b}}}}"
        )),
        ["v1 ConfigMap/ a get,create", "v1 ConfigMap/ b get"]
    );
    let list = "list: request.object, namespace: '{{ element }}', cloneList: {namespace: b, kinds: [v1/Secret, x.io/v1/Toy]}";
    assert_eq!(
        access(&format!(
            "generate: {{synchronize: true, foreach: [{{{list}}}]}}"
        )),
        [
            "v1 Secret/ * get,create,update,delete",
            "v1 Secret/ b list",
            "x.io/v1 Toy/ * get,create,update,delete",
            "x.io/v1 Toy/ b list"
        ]
    );
    let targets = "{apiVersion: v1, kind: Node/status, name: a}, {apiVersion: '*', kind: Pod}, {kind: '{{ request.name }}'}";
    assert_eq!(
        access(&format!("mutate: {{targets: [{targets}], {PATCH}}}")),
        [
            "v1 Node/status * get,update",
            "v1 Node/ * get",
            " Pod/ * get,list,update"
        ]
    );
}

#[test]
fn switches_come_from_the_rule_and_else_from_the_spec() {
    let facts = |spec: &str, own: &str, beside: &str| {
        let policy = policy(spec, &format!("{{generate: {{{MAP}, {own}}}, {beside}}}"));
        let it = &policy.rules()[0].background;
        let facts = [
            (it.fires_on_existing, "existing "),
            (it.reads_user, "user "),
            (it.reads_old_object, "old "),
            (!it.skips_background_requests, "loops "),
        ];
        let names = facts.iter().filter(|it| it.0).map(|it| it.1);
        (String::from_iter(names), it.digest.clone())
    };
    let existing = "{generateExisting: true, background: false}";
    let mut digests = std::collections::BTreeSet::new();
    for (spec, own, beside, expected) in [
        ("{}", "", "", ""),
        ("{useServerSideApply: true}", "", "", ""),
        (existing, "", "", "existing "),
        (existing, "generateExisting: false", "", ""),
        (
            existing,
            "data: {a: '{{ request.userInfo.username }}'}",
            "",
            "user ",
        ),
        (
            existing,
            "",
            "exclude: {subjects: [{kind: User, name: a}]}",
            "user ",
        ),
        (
            "{}",
            "data: {a: '{{ request.oldObject }}'}",
            "skipBackgroundRequests: false",
            "old loops ",
        ),
    ] {
        let (found, digest) = facts(spec, own, beside);
        assert_eq!(found, expected, "{spec} {own} {beside}");
        assert!(digests.insert(digest));
    }
    assert!(digests.contains(&facts("{emitWarning: true}", "", "").1));
    let orphans = |own| {
        let policy = policy("{}", &format!("generate: {{{MAP}, {own}}}"));
        policy.rules()[0]
            .body
            .generation()
            .unwrap()
            .orphans_downstream
    };
    assert_eq!(
        (
            orphans(""),
            orphans("orphanDownstreamOnPolicyDelete: false")
        ),
        (None, Some(false))
    );
}

#[test]
fn what_is_refused_when_written() {
    let table = "
        generate: {apiVersion: v1, kind: Secret} ; .generate.name ; is required
        generate: {kind: Secret, name: a} ; .generate.apiVersion ; is required
        generate: {MAP, data: {a: b}, clone: {name: a}} ; .generate ; only one of
        generate: {data: {a: b}, foreach: [{list: request, MAP}]} ; .generate ; only one of
        generate: {foreach: [{list: request, MAP, foreach: []}]} ; .generate.foreach[0].foreach ; unknown field
        generate: {MAP, data: {spec: [{+(a): b}]}} ; .generate.data ; anchors
        generate: {cloneList: {namespace: a}} ; .generate.cloneList ; `kinds` is required
        {generate: {MAP}, match: {resources: {kinds: [ConfigMap]}}} ; .generate.kind ; should not be the same
        {generate: {MAP}, mutate: {PATCH}} ; . ; does one thing
        mutate: {PATCH, mutateExistingOnPolicyUpdate: true} ; .mutate.targets ; needs `targets`
        mutate: {PATCH, targets: [{kind: Pod, name: '{{ target.a }}'}]} ; .mutate.targets[0].name ; it exists only in a target's
        mutate: {PATCH, mutateExistingOnPolicyUpdate: true, targets: [{kind: Pod, name: '{{ serviceAccountName }}'}]} ; . ; have no user";
    assert_table(
        &table.replace("MAP", MAP).replace("PATCH", PATCH),
        Compiled::problems,
    );
    let generate =
        format!("generate: {{{MAP}, clone: {{namespace: '{{{{ request.name }}}}', name: a}}}}");
    for field in ["admission", "generateExistingOnPolicyUpdate"] {
        let policy = policy(&format!("{field}: false"), &generate);
        assert_eq!(policy.problems[0].field, format!("spec.{field}"));
    }
    let mut namespaced = document("{}", &generate);
    (namespaced["kind"], namespaced["metadata"]["namespace"]) = ("Policy".into(), "a".into());
    let compiled = compile(&namespaced, &Options::default());
    assert!(
        matches!(compiled.problems(), [only] if only.field.ends_with("generate.clone.namespace"))
    );
}

#[test]
fn an_update_keeps_a_rules_triggers_unless_it_gives_up_the_downstreams() {
    let call = |method| format!("context: [{{name: a, apiCall: {{urlPath: /api, {method}}}}}]");
    let (stored, same) = (call("method: GET"), call("") + ", exclude: {resources: {}}");
    let services = format!("{stored}, match: {{resources: {{kinds: [Service]}}}}");
    let other = MAP.replace("name: a", "name: b");
    for (synchronize, beside, generate, expected) in [
        (
            true,
            &*same,
            &*format!("{MAP}, data: {{a: b}}, clone: {{}}"),
            "",
        ),
        (true, "", MAP, "refused context"),
        (true, &format!("{stored}, name: s"), MAP, "refused name"),
        (true, &services, MAP, "refused match"),
        (false, &services, MAP, ""),
        (true, &services, &other, "warned generate"),
        (true, "name: s", &other, "warned generate"),
    ] {
        let old = document(
            "{}",
            &format!("{{generate: {{{MAP}, synchronize: {synchronize}}}, {stored}}}"),
        );
        let new = document("{}", &format!("{{generate: {{{generate}}}, {beside}}}"));
        let found = check_update(&Key::of(PolicyKind::ClusterPolicy, &new), &new, &old);
        let named = (found.iter().zip(["refused ", "warned "])).flat_map(|(all, how)| {
            all.iter()
                .map(move |it| it.field.replace("spec.rules[0].", how))
        });
        assert_eq!(String::from_iter(named), expected, "{beside} {generate}");
    }
}

#[test]
fn a_namespace_must_fit_the_scope_of_its_kind() {
    let scope_of = |_: &str, kind: &str| match kind {
        "Secret" => Some(KindScope::Namespaced),
        "Node" => Some(KindScope::Cluster),
        "Down" => None,
        _ => Some(KindScope::Unknown),
    };
    for (generate, expected) in [
        ("kind: Secret", "namespace"),
        (
            "kind: Secret, namespace: a, clone: {name: a}",
            "clone.namespace",
        ),
        ("kind: Toy", "namespace"),
        ("kind: Down", ""),
        ("kind: '{{ request.name }}'", ""),
        ("kind: Node", ""),
        (
            "foreach: [{apiVersion: v1, kind: Node, namespace: a}]",
            "foreach[0].namespace",
        ),
        (
            "namespace: a, cloneList: {kinds: [v1/Secret]}",
            "cloneList.namespace",
        ),
        ("namespace: a, cloneList: {kinds: [v1/Node]}", ""),
        (
            "namespace: a, cloneList: {kinds: [v1/Node, v1/Secret]}",
            "cloneList.kinds",
        ),
    ] {
        let document = document("{}", &format!("generate: {{apiVersion: v1, {generate}}}"));
        let found = check_scopes(
            &Key::of(PolicyKind::ClusterPolicy, &document),
            &document,
            &scope_of,
        );
        let fields = found
            .iter()
            .map(|it| it.field.replace("spec.rules[0].generate.", ""));
        assert_eq!(String::from_iter(fields), expected, "{generate}");
    }
}
