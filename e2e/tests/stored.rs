//! Updates and deletes of what the chart's rights do not let kubegate read.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

const JSON_PATCH: &str = "application/json-patch+json";
const WORD: &str = "swordfish";

const NOT_EXPIRED: &str = "
- name: not-expired
  match: {any: [{resources: {kinds: ['*'], namespaces: ['{ns}']}}]}
  validate: {message: it has expired, pattern: {metadata: {=(labels): {X(expired): 'null'}}}}
";
const STAMP: &str = "
- name: stamp
  match: {any: [{resources: {kinds: [Secret], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {metadata: {annotations: {last: '{{ request.operation }}'}}}}
";

fn secret(name: &str) -> Value {
    with(
        named("v1", "Secret", name),
        json!({"data": {"word": BASE64_STANDARD.encode(WORD)}}),
    )
}

fn label(key: &str) -> Value {
    labelled(json!({}), key, "yes")
}

/// A user who has just `verbs` on Secrets.
fn writer(lab: &Lab<'_>, name: &str, verbs: &[&str]) -> User {
    let (user, role) = (
        lab.service_account(name),
        format!("{}-{name}", lab.namespace),
    );
    let rules = json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": verbs}]});
    let definition = named("rbac.authorization.k8s.io/v1", "ClusterRole", &role);
    lab.direct.create(&with(definition, rules)).ok();
    let subject = json!({"kind": "User", "name": user.name});
    (lab.direct
        .create(&binding("RoleBinding", name, &role, subject)))
    .ok();
    let question = format!("auth can-i {} secrets", verbs[0]);
    eventually("the role is in force", || {
        lab.server.kubectl(&user, &question).succeeded()
    });
    user
}

#[test]
fn helm_works_under_a_wildcard_policy() {
    let lab = Lab::new();
    let proxy = lab.enforce(&format!("{NOT_EXPIRED}{STAMP}"));
    for command in [
        "create web",
        "install web web",
        "upgrade web web --set=replicaCount=2",
        "rollback web",
        "uninstall web",
    ] {
        let said = proxy.helm(&lab.plane.tom, command).ok();
        assert!(!said.contains("kubegate"), "{said}");
    }
    let decisions = proxy.log();
    assert_mentions(&decisions, &[r#"operation="UPDATE" kind="Secret""#]);
}

#[test]
fn the_callers_rights_read_what_ours_do_not() {
    let lab = Lab::new().with_client_certificates().firewalled();
    let widget = lab.define_widgets(&json!({"type": "object"}));
    let locked = deny_when(
        "locked",
        "{kinds: [Secret, Widget], operations: [UPDATE, DELETE]}",
        "request.oldObject.metadata.labels.locked == 'yes'",
    );
    let proxy = lab.enforce(&format!("{NOT_EXPIRED}{locked}"));
    let question = format!("auth can-i get secrets --as {}", proxy.account());
    (lab.server.kubectl(&lab.plane.admin, &question)).fails_with("no\n");
    for (user, object) in lab.developers().into_iter().zip([secret("s"), widget]) {
        let (client, at) = (proxy.client(user), path(&object));
        client.create(&object).ok();
        let stored = client.merge(&at, &label("fresh")).ok();
        client.put(&labelled(stored, "put", "yes")).ok();
        client
            .apply(&labelled(object.clone(), "applied", "yes"))
            .ok();
        client
            .merge(&at, &label("expired"))
            .denied_by("not-expired");
        client.delete(&at).ok();

        client.create(&labelled(object, "locked", "yes")).ok();
        client.merge(&at, &label("fresh")).denied_by("locked");
        client.delete(&at).denied_by("locked");
    }
}

#[test]
fn a_caller_who_may_not_read_is_judged_and_mutated() {
    let lab = Lab::new().firewalled();
    let user = writer(&lab, "blind", &["create", "update", "patch", "delete"]);
    let kept = deny_when(
        "kept",
        "{kinds: [Secret], names: [kept], operations: [DELETE]}",
        "request.oldObject.metadata.name == 'kept'",
    );
    let proxy = lab.enforce(&format!("{NOT_EXPIRED}{STAMP}{kept}"));
    let (client, at) = (proxy.client(&user), path(&secret("s")));
    type Write = fn(&Client, &str, &str) -> Reply;
    let writes: [Write; 5] = [
        |client, at, key| client.merge(at, &label(key)),
        |client, at, key| client.send("PATCH", at, STRATEGIC, label(key).to_string()),
        |client, at, key| {
            let add = json!([{"op": "add", "path": "/metadata/labels", "value": {key: "yes"}}]);
            client.send("PATCH", at, JSON_PATCH, add.to_string())
        },
        |client, _, key| client.put(&labelled(secret("s"), key, "yes")),
        |client, _, key| client.apply(&labelled(named("v1", "Secret", "s"), key, "yes")),
    ];
    for write in writes {
        lab.direct.create(&secret("s")).ok();
        write(&client, &at, "expired").denied_by("not-expired");
        write(&client, &at, "fresh").ok();
        let stored = lab.direct.get(&at).ok();
        assert_eq!(stored["metadata"]["labels"], json!({"fresh": "yes"}));
        assert_eq!(stored["metadata"]["annotations"], json!({"last": "UPDATE"}));
        assert_eq!(stored["data"], secret("s")["data"]);
        client.delete(&at).ok();
        assert!(!lab.direct.exists(&at));
    }
    client.merge(&at, &label("fresh")).failed(404);
    let created = client.apply(&secret("kept")).ok();
    assert_eq!(created["metadata"]["annotations"]["last"], "CREATE");
    client.delete(&path(&created)).denied_by("kept");
}

#[test]
fn a_rule_that_reads_a_hidden_object_fails_closed_and_shows_nothing() {
    let lab = Lab::new().proxy_only();
    let user = writer(&lab, "blind", &["update", "delete"]);
    let stored = lab
        .direct
        .create(&labelled(secret("s"), "expired", "yes"))
        .ok();
    let (at, other) = (path(&stored), named("v1", "Secret", "s"));
    let rule = |resources: &str, rest: &str| {
        format!(
            "- {{name: r, match: {{any: [{{resources: {{kinds: [Secret], {resources}}}}}]}}, {rest}}}"
        )
    };
    let quoting = "validate: {message: 'it was {{ request.oldObject.data.word }}', deny: {}}";
    let on_create =
        "preconditions: {all: [{key: '{{ request.operation }}', operator: Equals, value: CREATE}]}";
    let is_tls = "{key: '{{ request.object.type }}', operator: Equals, value: kubernetes.io/tls}";
    let no_team = "validate: {message: no team, pattern: {metadata: {labels: {team: '?*'}}}}";
    let not_us = format!(
        "exclude: {{any: [{{subjects: [{{kind: User, name: '{}'}}]}}]}}",
        user.name
    );
    let hidden = "neither you nor kubegate may read";
    for (rules, update, deletion) in [
        (rule("", quoting), Some(hidden), Some(hidden)),
        (rule("", &format!("{on_create}, {quoting}")), None, None),
        (rule("names: [other]", quoting), None, None),
        (
            rule(
                "",
                &format!(
                    "{}, {quoting}",
                    on_create.replace("}]}", &format!("}}, {is_tls}]}}"))
                ),
            ),
            None,
            None,
        ),
        (
            rule(
                "",
                &format!("preconditions: {{all: [{is_tls}]}}, {no_team}"),
            ),
            None,
            None,
        ),
        (
            rule(
                "selector: {matchLabels: {a: b}}",
                &format!("{not_us}, {quoting}"),
            ),
            None,
            None,
        ),
        (
            rule("", &quoting.replace("data.word", "metadata.generateName")),
            Some(hidden),
            Some(hidden),
        ),
        (
            rule(
                "selector: {matchLabels: {expired: 'yes'}}",
                "validate: {deny: {}}",
            ),
            None,
            Some(hidden),
        ),
        (
            rule(
                "",
                "validate: {cel: {expressions: [{expression: '!has(oldObject.data)'}]}}",
            ),
            Some(hidden),
            Some(hidden),
        ),
        // The name alone would fail this too, and so pass for an existing violation.
        (rule("", no_team), Some("no team"), None),
    ] {
        let lenient = json!({"spec": {"failurePolicy": "Ignore"}});
        let proxy = lab
            .serve()
            .policy(&with(lab.policy(&rules), lenient))
            .start();
        let (client, dry) = (proxy.client(&user), format!("{at}?dryRun=All"));
        let replies = [
            client.send("PUT", &dry, JSON, other.to_string()),
            client.delete(&dry),
        ];
        for (reply, expected) in replies.into_iter().zip([update, deletion]) {
            let shown = format!("{reply}{}{}", reply.warnings(), proxy.log());
            assert!(
                !shown.contains(stored["data"]["word"].as_str().unwrap()),
                "{shown}"
            );
            match expected {
                Some(cause) => assert_mentions(reply.failed(403), &[cause]),
                None => assert!(reply.succeeded(), "{rules}: {reply}"),
            }
        }
    }
}

#[test]
fn a_caller_who_may_not_read_keeps_their_exception_and_may_repair_an_object() {
    let lab = Lab::new().firewalled();
    let user = writer(&lab, "blind", &["patch"]);
    let stamped = json!({"metadata": {"annotations": {"last": "UPDATE"}}});
    let at = path(&lab.direct.create(&with(secret("s"), stamped)).ok());
    let needs_team = yaml(
        "{matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [secrets], operations: [UPDATE]}]},
          validations: [{expression: 'has(object.metadata.labels.team)'}]}",
    );
    let bound = json!({"policyName": "team", "validationActions": ["Deny"]});
    for (kind, spec) in [("Policy", needs_team), ("PolicyBinding", bound)] {
        let kind = format!("ValidatingAdmission{kind}");
        let native = named("admissionregistration.k8s.io/v1", &kind, "team");
        lab.direct.create(&with(native, json!({"spec": spec}))).ok();
    }
    let exception = json!({"spec": {
        "exceptions": [{"policyName": lab.namespace, "ruleNames": ["locked"]}],
        "match": {"any": [{"resources": {"kinds": ["Secret"], "names": ["s"]}}]},
    }});
    (lab.direct.create(&with(
        named("kyverno.io/v2", "PolicyException", "e"),
        exception,
    )))
    .ok();
    let locked = deny_when(
        "locked",
        "{kinds: [Secret]}",
        "request.oldObject.type == 'Opaque'",
    );
    let serve = lab.serve().rules(&format!("{STAMP}{locked}"));
    let proxy = serve.set("--exception-namespace", "{ns}").start();
    let client = proxy.client(&user);
    let unstamped = with(
        label("team"),
        json!({"metadata": {"annotations": {"last": "x"}}}),
    );
    assert_mentions(
        client.merge(&at, &unstamped).failed(403),
        &["cannot mutate this patch"],
    );
    client.merge(&at, &label("team")).ok();
}
