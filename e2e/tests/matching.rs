//! Which writes a rule applies to, and what its action does.

use serde_json::json;

use crate::support::*;

#[test]
fn a_namespace_name_must_end_in_a_size() {
    let lab = Lab::new();
    let proxy = lab.enforce(
        "
- name: sized
  match: {any: [{resources: {kinds: [Namespace]}}]}
  validate: {pattern: {metadata: {name: '*-sm | *-md | *-lg'}}}",
    );
    proxy
        .kubectl(&lab.plane.admin, "create namespace s1")
        .fails_with("sized");
    assert!(!lab.direct.exists(&path(&namespace("s1"))));
    proxy
        .kubectl(&lab.plane.admin, "create namespace {ns}-md")
        .ok();
}

#[test]
fn an_audit_failure_is_stored_and_shown_as_a_warning() {
    let lab = Lab::new();
    let audit = with(
        lab.policy(NO_PINK),
        json!({"spec": {"validationFailureAction": "Audit"}}),
    );
    let proxy = lab.serve().policy(&audit).start();
    let printed = proxy
        .kubectl(
            &lab.plane.tom,
            "create configmap c --from-literal color=pink",
        )
        .ok();
    assert_mentions(
        &printed,
        &[
            &format!("Warning: policy {}.no-pink:", lab.namespace),
            "pink is taken",
        ],
    );
    assert!(lab.direct.exists(&format!("{CONFIG_MAPS}/c")));
    assert_eq!(
        proxy
            .client(&lab.plane.tom)
            .create(&config_map("d", "blue"))
            .warnings(),
        ""
    );
}

#[test]
fn selectors_and_overrides_follow_the_namespaces_labels() {
    let lab = Lab::new();
    let mut policy = lab.policy(NO_PINK);
    let rule = &mut policy["spec"]["rules"][0];
    rule["match"]["any"][0]["resources"]["namespaceSelector"] =
        json!({"matchLabels": {"stage": "?*"}});
    rule["validate"]["failureActionOverrides"] =
        json!([{"action": "Audit", "namespaceSelector": {"matchLabels": {"stage": "trial"}}}]);
    let proxy = lab.serve().policy(&policy).start();
    let client = proxy.client(&lab.plane.tom);
    let attempt = || {
        client.post(
            &format!("{CONFIG_MAPS}?dryRun=All"),
            &config_map("c", "pink"),
        )
    };
    let stage = |stage| {
        lab.direct
            .merge(
                &path(&namespace(&lab.namespace)),
                &labelled(json!({}), "stage", stage),
            )
            .ok()
    };
    attempt().ok();
    stage("live");
    eventually("the rule is enforced", || attempt().code == 403);
    stage("trial");
    eventually("the rule only warns", || {
        attempt().warnings().contains("no-pink")
    });
    attempt().ok();
}

#[test]
fn an_existing_violation_may_still_be_updated() {
    let lab = Lab::new().proxy_only();
    let proxy = lab.enforce(NO_PINK);
    let stored = path(&lab.direct.create(&config_map("c", "pink")).ok());
    proxy
        .client(&lab.plane.tom)
        .merge(&stored, &json!({"data": {"size": "s"}}))
        .ok();
}

#[test]
fn default_exclusions_apply_unless_switched_off() {
    let lab = Lab::new().proxy_only();
    let rules = deny_when("nothing", "{kinds: [ConfigMap, Node]}", "`true`");
    let (usual, strict) = (
        lab.serve()
            .rules(&rules)
            .set("--namespace", "kubegate")
            .start(),
        lab.serve()
            .rules(&rules)
            .flag("--no-default-exclusions")
            .start(),
    );
    let (usual, strict) = (
        usual.client(&lab.plane.admin),
        strict.client(&lab.plane.admin),
    );
    let (map, node) = (config_map("c", "blue"), named("v1", "Node", "excluded"));
    usual.create(&map).denied_by("nothing");
    usual
        .post("/api/v1/namespaces/kubegate/configmaps?dryRun=All", &map)
        .ok();
    for (target, object) in [
        ("namespaces/kube-system/configmaps", &map),
        ("nodes", &node),
    ] {
        let target = format!("/api/v1/{target}?dryRun=All");
        usual.post(&target, object).ok();
        strict.post(&target, object).denied_by("nothing");
    }
}

#[test]
fn an_operator_can_exclude_resources_users_and_groups() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab
        .serve()
        .rules(NO_PINK)
        .set("--exclude-resource", "[ConfigMap,{ns},free-*]")
        .set("--exclude-user", "tom")
        .set("--exclude-group", "system:masters")
        .start();
    let create = |user, name| proxy.client(user).create(&config_map(name, "pink"));
    create(&lab.plane.carol, "c").denied_by("no-pink");
    create(&lab.plane.carol, "free-c").ok();
    create(&lab.plane.tom, "by-user").ok();
    create(&lab.plane.admin, "by-group").ok();
}

#[test]
fn exceptions_count_only_in_the_named_namespace() {
    let lab = Lab::new().proxy_only();
    let elsewhere = Lab::on(lab.plane);
    let honouring = lab
        .serve()
        .rules(NO_PINK)
        .set("--exception-namespace", "{ns}")
        .start();
    let exception = |name| {
        with(
            named("kyverno.io/v2", "PolicyException", name),
            json!({"spec": {
                "exceptions": [{"policyName": lab.namespace, "ruleNames": ["no-*"]}],
                "match": {"any": [{"resources": {"kinds": ["ConfigMap"], "names": [name]}}]},
            }}),
        )
    };
    let client = honouring.client(&lab.plane.tom);
    client
        .create(&config_map("granted", "pink"))
        .denied_by("no-pink");
    elsewhere.direct.create(&exception("foreign")).ok();
    lab.direct.create(&exception("granted")).ok();
    eventually("the exception applies", || {
        client.create(&config_map("granted", "pink")).succeeded()
    });
    client
        .create(&config_map("foreign", "pink"))
        .denied_by("no-pink");

    let ignoring = lab.enforce(NO_PINK);
    let anywhere = lab
        .serve()
        .rules(NO_PINK)
        .set("--exception-namespace", "*")
        .start();
    ignoring
        .client(&lab.plane.tom)
        .create(&config_map("foreign", "pink"))
        .denied_by("no-pink");
    anywhere
        .client(&lab.plane.tom)
        .create(&config_map("foreign", "pink"))
        .ok();
}

#[test]
fn a_metadata_rule_guards_the_template_only_if_it_names_pods_alone() {
    let lab = Lab::new().proxy_only();
    let on_top = labelled(deployment("top"), "team", "a");
    let in_template = with(
        deployment("inner"),
        json!({"spec": {"template": labelled(json!({}), "team", "a")}}),
    );
    for (kinds, allowed, denied) in [
        ("Pod", &in_template, &on_top),
        ("Pod, Deployment", &on_top, &in_template),
        ("'*'", &on_top, &in_template),
    ] {
        let proxy = lab.enforce(&format!(
            "
- name: team
  match: {{any: [{{resources: {{kinds: [{kinds}]}}}}]}}
  validate: {{pattern: {{metadata: {{labels: {{team: '?*'}}}}}}}}"
        ));
        let (client, dry) = (
            proxy.client(&lab.plane.tom),
            format!("{}?dryRun=All", collection(allowed)),
        );
        client.post(&dry, allowed).ok();
        client.post(&dry, denied).denied_by(if kinds == "Pod" {
            "autogen-team"
        } else {
            "team"
        });
    }
}

#[test]
fn a_wildcard_rule_leaves_access_and_token_reviews_alone() {
    let lab = Lab::new();
    let proxy = lab.enforce(&deny_when("nothing", "{kinds: ['*']}", "`true`"));
    let client = proxy.client(&lab.plane.admin);
    client.create(&config_map("c", "blue")).denied_by("nothing");
    let access = json!({"resourceAttributes": {"verb": "get", "resource": "pods"}});
    for (resource, spec) in [
        (
            "authorization.k8s.io/v1/selfsubjectaccessreviews",
            access.clone(),
        ),
        (
            "authorization.k8s.io/v1/subjectaccessreviews",
            with(access, json!({"user": "tom"})),
        ),
        (
            "authentication.k8s.io/v1/tokenreviews",
            json!({"token": lab.plane.tom.token}),
        ),
    ] {
        client
            .post(
                &format!("/apis/{resource}?fieldManager={{ns}}"),
                &json!({"spec": spec}),
            )
            .ok();
    }
    let seen = lab.audited("fieldManager={ns}", |event| {
        event["objectRef"]["resource"] == "tokenreviews"
    });
    assert_eq!(
        seen.iter()
            .filter(|event| event["requestURI"].as_str().unwrap().contains("reviews"))
            .count(),
        3,
        "{seen:?}"
    );
}
