//! Where policies come from, how they are checked, and what their status says.

use serde_json::{Value, json};

use crate::support::*;

const NAMESPACE_FILTER: &str = ", namespaces: ['{ns}']";

fn denies(client: &Client, color: &str) -> bool {
    let reply = client.post(
        &format!("{CONFIG_MAPS}?dryRun=All"),
        &config_map("c", color),
    );
    assert!([201, 403].contains(&reply.code), "{reply}");
    reply.code == 403
}

/// Waits for the policy's Ready condition to have this status, and gives the whole status.
fn status_when(lab: &Lab, policy: &Value, ready: &str) -> Value {
    let status = || lab.direct.get(&path(policy)).ok()["status"].clone();
    eventually(&format!("Ready is {ready}"), || {
        let status = status();
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == ready)
    });
    status()
}

#[test]
fn a_policy_written_through_the_proxy_applies_to_the_very_next_request() {
    let lab = Lab::new();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.admin);
    for (api_version, kind) in [
        ("kyverno.io/v1", "ClusterPolicy"),
        ("kyverno.io/v2beta1", "ClusterPolicy"),
        ("kyverno.io/v1", "Policy"),
    ] {
        let policy = |rules: &str| {
            // A Policy may not filter by namespace.
            let filter = if kind == "Policy" {
                ""
            } else {
                NAMESPACE_FILTER
            };
            let policy = lab.policy(&rules.replace(NAMESPACE_FILTER, filter));
            with(policy, json!({"apiVersion": api_version, "kind": kind}))
        };
        let pink = policy(NO_PINK);
        client
            .post(&format!("{}?dryRun=All", collection(&pink)), &pink)
            .ok();
        assert!(!denies(&client, "pink"));
        client.create(&pink).ok();
        assert!(denies(&client, "pink"));
        client
            .merge(&path(&pink), &policy(&NO_PINK.replace("pink", "grey")))
            .ok();
        assert!(denies(&client, "grey") && !denies(&client, "pink"));
        client.delete(&path(&pink)).ok();
        assert!(!denies(&client, "grey"));
    }
}

#[test]
fn a_policy_written_directly_is_followed_and_becomes_ready() {
    let lab = Lab::new();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.tom);
    let policy = lab.direct.create(&lab.policy(NO_PINK)).ok();
    eventually("the policy applies", || denies(&client, "pink"));
    assert_eq!(
        status_when(&lab, &policy, "True")["rulecount"]["validate"],
        1
    );
    let table = proxy.kubectl(&lab.plane.admin, "get cpol {ns}").ok();
    assert_mentions(&table, &["READY", "True"]);
    lab.direct.delete(&path(&policy)).ok();
    eventually("the policy is gone", || !denies(&client, "pink"));
}

#[test]
fn a_generate_rule_is_checked_against_discovery_and_its_old_form() {
    let lab = Lab::new();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.admin);
    let rule = "[{name: r, match: {any: [{resources: {kinds: [Service], namespaces: ['{ns}']}}]},
      generate: {synchronize: true, apiVersion: v1, kind: ConfigMap, name: first, namespace: '{ns}'}}]";
    let policy = |old, new| lab.policy(&rule.replace(old, new));
    let refused = client.create(&policy(", namespace: '{ns}'", ""));
    assert_mentions(
        refused.failed(403),
        &["the kind ConfigMap needs a `namespace`"],
    );
    let at = path(&client.create(&lab.policy(rule)).ok());
    let refused = client.merge(&at, &policy("Service", "Pod"));
    assert_mentions(refused.failed(403), &["immutable", "spec.rules[0].match"]);
    let renamed = client.merge(&at, &policy("first", "second"));
    assert_mentions(&renamed.warnings(), &["could result in stale targets"]);
    renamed.ok();
}

#[test]
fn a_namespaced_policy_stays_in_its_namespace() {
    let lab = Lab::new();
    let other = Lab::on(lab.plane);
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.tom);
    let everything = lab.policy(&deny_when("nothing", "{kinds: [ConfigMap]}", "`true`"));
    client
        .create(&with(everything, json!({"kind": "Policy"})))
        .ok();
    assert!(denies(&client, "blue"));
    client
        .post(
            &CONFIG_MAPS.replace("{ns}", &other.namespace),
            &config_map("c", "blue"),
        )
        .ok();
}

#[test]
fn a_wrong_policy_is_refused_with_every_problem() {
    let lab = Lab::new();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.admin);
    let unclosed = deny_when(
        "unclosed",
        "{kinds: [ConfigMap], namespaces: ['{ns}']}",
        "length(request.name",
    );
    let wrong = lab.policy(&format!(
        "{}{unclosed}",
        NO_PINK.replace("pattern", "patern")
    ));
    let expected = [&lab.namespace, "no-pink", "patern", "pattern", "unclosed"];
    for reply in [client.create(&wrong), client.apply(&wrong)] {
        assert_mentions(reply.failed(reply.code), &expected);
    }
    assert!(!lab.direct.exists(&path(&wrong)));

    client.create(&lab.policy(NO_PINK)).ok();
    let reply = client.merge(&path(&wrong), &wrong);
    assert_mentions(reply.failed(reply.code), &expected);
    assert!(denies(&client, "pink") && !denies(&client, "blue"));
}

#[test]
fn a_rule_that_cannot_run_is_refused_or_else_fails_closed_and_says_so() {
    let lab = Lab::new().proxy_only();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.admin);
    let policy = lab.policy(
        "
- name: signed
  match: {any: [{resources: {kinds: [Pod], namespaces: ['{ns}']}}]}
  verifyImages: [{imageReferences: ['*'], failureAction: Enforce, attestors: [{entries: [{keys: {kms: 'awskms:///alias/ci'}}]}]}]",
    );
    let refusal = client.create(&policy);
    assert_mentions(refusal.failed(refusal.code), &["signed", "verifyImages"]);

    lab.direct.create(&policy).ok();
    assert_mentions(
        &status_when(&lab, &policy, "False").to_string(),
        &["verifyImages"],
    );
    let attempt = || client.post(&format!("{PODS}?dryRun=All"), &pod("p"));
    eventually("it denies what it matches", || attempt().code == 403);
    assert!(!denies(&client, "blue"));
    lab.direct
        .merge(
            &path(&policy),
            &json!({"spec": {"failurePolicy": "Ignore"}}),
        )
        .ok();
    eventually("it only warns", || {
        attempt().warnings().contains("verifyImages")
    });
    client.delete(&path(&policy)).ok();
}

#[test]
fn status_shows_json_patches_moved_into_each_controllers_template() {
    let lab = Lab::new();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.admin);
    let policy = lab.policy(r#"
- name: non-root
  match: {any: [{resources: {kinds: [Pod], namespaces: ['{ns}']}}]}
  mutate:
    foreach:
      - list: request.object.spec.containers
        preconditions: {all: [{key: '{{ images.containers."{{ element.name }}".registry }}', operator: Equals, value: registry.example}]}
        patchesJson6902: |-
          - op: add
            path: /spec/containers/{{elementIndex}}/securityContext/runAsNonRoot
            value: true"#);
    client.create(&policy).ok();
    let generated = &status_when(&lab, &policy, "True")["autogen"]["rules"];
    assert_eq!(
        [&generated[0]["name"], &generated[1]["name"]],
        ["autogen-non-root", "autogen-cronjob-non-root"]
    );
    assert_mentions(
        &generated[0].to_string(),
        &["/spec/template/spec/containers/{{elementIndex}}/"],
    );
    assert_mentions(
        &generated[1].to_string(),
        &["/spec/jobTemplate/spec/template/spec/containers/{{elementIndex}}/"],
    );

    let spec = json!({"restartPolicy": "Never", "containers": [{"name": "other", "image": "other:1"}, pod("p")["spec"]["containers"][0]]});
    let job = json!({"spec": {"template": {"spec": spec}}});
    let cron_job = with(
        named("batch/v1", "CronJob", "c"),
        json!({"spec": {"schedule": "@daily", "jobTemplate": job}}),
    );
    for (object, template) in [
        (with(named("batch/v1", "Job", "j"), job), "/spec/template"),
        (cron_job, "/spec/jobTemplate/spec/template"),
    ] {
        let stored = client.create(&object).ok();
        let containers = &stored.pointer(template).unwrap()["spec"]["containers"];
        assert_eq!(
            [
                &containers[0]["securityContext"],
                &containers[1]["securityContext"]
            ],
            [&json!(null), &json!({"runAsNonRoot": true})]
        );
    }
}

#[test]
fn policy_files_are_reloaded_and_a_broken_one_keeps_the_last_good_set() {
    let lab = Lab::new().proxy_only();
    let banning = |color| lab.policy(&NO_PINK.replace("pink", color)).to_string();
    lab.files.write("policies/README.md", "Not a policy.");
    lab.files.write("policies/colors.yaml", banning("pink"));
    let proxy = lab
        .serve()
        .set("--policies", &lab.files.path("policies"))
        .start();
    let client = proxy.client(&lab.plane.tom);
    assert!(denies(&client, "pink"));

    lab.files.write("policies/colors.yaml", banning("grey"));
    eventually("the change applies", || denies(&client, "grey"));
    assert!(!denies(&client, "pink"));

    lab.files.write(
        "policies/colors.yaml",
        banning("teal").replace("pattern", "patern"),
    );
    proxy.logged(&["colors.yaml", "patern"]);
    assert!(denies(&client, "grey") && !denies(&client, "teal"));
    assert_eq!(proxy.admin("/readyz"), Some(200));

    lab.files.write("policies/colors.yaml", banning("teal"));
    eventually("the repair applies", || denies(&client, "teal"));
}

#[test]
fn crds_may_be_installed_after_start_up_and_controllers_inherit_mutations() {
    let mut plane = Plane::start(&[]);
    plane.start_controllers(&["deployment", "replicaset"]);
    let lab = Lab::on(&plane);
    let proxy = lab.enforce(NO_PINK);
    let client = proxy.client(&plane.admin);
    assert!(denies(&client, "pink"));

    plane.install_crds();
    let policy = with(
        lab.policy(
            "
- name: stamp
  match: {any: [{resources: {kinds: [Pod]}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {stamp: here}}}}",
        ),
        json!({"metadata": {"name": "late"}}),
    );
    lab.direct.create(&policy).ok();
    status_when(&lab, &policy, "True");
    client.create(&deployment("web")).ok();
    let first_pod = || lab.direct.get(PODS).ok()["items"][0].clone();
    eventually("the controllers make a Pod", || first_pod().is_object());
    assert_eq!(first_pod()["metadata"]["labels"]["stamp"], "here");
}

#[test]
fn our_report_crds_keep_results_and_show_their_counts() {
    let lab = Lab::new();
    let content = json!({
        "scope": {"kind": "Pod", "name": "judged"}, "summary": {"pass": 0, "fail": 41},
        "results": [{"policy": "p", "rule": "r", "result": "fail", "source": "test", "properties": {"a": "b"}}],
    });
    for (kind, short) in [("PolicyReport", "polr"), ("ClusterPolicyReport", "cpolr")] {
        let report = with(
            named("wgpolicyk8s.io/v1alpha2", kind, &lab.namespace),
            content.clone(),
        );
        assert_eq!(
            lab.direct.create(&report).ok()["results"],
            content["results"]
        );
        assert_mentions(
            &lab.server
                .kubectl(&lab.plane.admin, &format!("get {short} {{ns}}"))
                .ok(),
            &["FAIL", "judged", "41"],
        );
    }
}
