//! Whose rights background rules use, who judges their writes, and the rules that need a request.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::*;

const RBAC: &str = "rbac.authorization.k8s.io/v1";
const CONTROLLER: &str = "system:serviceaccount:kyverno:kyverno-background-controller";

/// A policy whose one rule generates `what` for the ServiceAccounts of the lab.
fn generating(lab: &Lab<'_>, kind: &str, name: &str, what: &str) -> Value {
    let mut policy = lab.policy(&format!(
        "
- name: make
  match: {{any: [{{resources: {{kinds: [ServiceAccount], names: [default], namespaces: ['{{ns}}']}}}}]}}
  generate: {{generateExisting: true, namespace: '{{ns}}', name: {name}, {what}}}"
    ));
    if kind == "Policy" {
        let filter = &mut policy["spec"]["rules"][0]["match"]["any"][0]["resources"];
        json_patch::merge(filter, &json!({"namespaces": null}));
    }
    let name = format!("{}-{name}", lab.namespace);
    json_patch::merge(&mut policy, &named("kyverno.io/v1", kind, &name));
    policy
}

#[track_caller]
fn await_status(lab: &Lab<'_>, policy: &Value, part: &str) -> String {
    let status = || lab.direct.get(&path(policy)).ok()["status"].to_string();
    eventually(&format!("the status says {part}"), || {
        status().contains(part)
    });
    status()
}

#[track_caller]
fn await_object(lab: &Lab<'_>, object: &Value) -> Value {
    eventually(&format!("{} is made", path(object)), || {
        lab.direct.exists(&path(object))
    });
    lab.direct.get(&path(object)).ok()
}

fn grant(lab: &Lab<'_>, user: &User, rules: &str) {
    let role = with(named(RBAC, "Role", "tenant"), json!({"rules": yaml(rules)}));
    lab.direct.apply(&role).ok();
    let bound = binding(
        "RoleBinding",
        "tenant",
        "tenant",
        json!({"kind": "User", "name": user.name}),
    );
    lab.direct
        .apply(&with(bound, json!({"roleRef": {"kind": "Role"}})))
        .ok();
}

#[test]
fn a_generated_object_is_judged_once_and_a_missing_right_comes_with_its_role() {
    let mut plane = Plane::start(&[]);
    plane.install_crds();
    plane.start_controllers(&["clusterrole-aggregation"]);
    let lab = Lab::on(&plane);
    let stamp = "
- name: stamp
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {data: {by: '{{ request.object.data.by || `\"\"` }}+{{ request.userInfo.username }}'}}}
- name: no-quoting
  match: {any: [{resources: {kinds: [Secret], names: [quoted]}}]}
  validate: {message: 'it holds {{ request.object.data.key }}', deny: {}}";
    let marking = |name: &str, evaluation: Value| {
        let spec = yaml(&format!(
            "
matchConstraints: {{resourceRules: [{{apiGroups: [''], apiVersions: [v1], resources: [configmaps], operations: [CREATE]}}]}}
mutations: [{{patchType: ApplyConfiguration, applyConfiguration: {{expression: 'Object{{data: {{\"{name}\": \"yes\"}}}}'}}}}]"
        ));
        let spec = with(spec, json!({"evaluation": evaluation}));
        with(
            named("policies.kyverno.io/v1", "MutatingPolicy", name),
            json!({"spec": spec}),
        )
    };
    lab.direct.create(&marking("skips", json!({}))).ok();
    let sees = marking("sees", json!({"skipBackgroundRequests": false}));
    lab.direct.create(&sees).ok();
    let proxy = lab.enforce(&format!("{NO_PINK}{stamp}"));
    let admin = proxy.client(&plane.admin);
    let colored = |name, color| {
        let what = format!("apiVersion: v1, kind: ConfigMap, data: {{data: {{color: {color}}}}}");
        generating(&lab, "ClusterPolicy", name, &what)
    };
    admin.create(&colored("put", "blue")).ok();
    admin
        .create(&with(
            colored("applied", "blue"),
            json!({"spec": {"useServerSideApply": true}}),
        ))
        .ok();
    for (name, manager) in [
        ("put", "kubegate-background"),
        ("applied", "kyverno-generate"),
    ] {
        let made = await_object(&lab, &config_map(name, ""));
        assert_eq!(
            made["data"],
            json!({"color": "blue", "by": format!("+{CONTROLLER}"), "sees": "yes"})
        );
        assert_eq!(made["metadata"]["managedFields"][0]["manager"], manager);
    }
    let pink = admin.create(&colored("pink", "pink")).ok();
    await_status(&lab, &pink, "pink is taken");
    assert!(!lab.direct.exists(&path(&config_map("pink", ""))));

    // The proxy and the webhook refuse alike, and the role that they name is all that it takes.
    let secret = |name| {
        generating(
            &lab,
            "ClusterPolicy",
            name,
            "apiVersion: v1, kind: Secret, data: {data: {key: aHVzaA==}}",
        )
    };
    let refusal = admin.create(&secret("s")).failed(403).to_owned();
    assert_mentions(
        &refusal,
        &[
            "kubegate may not create secrets in lab-",
            "spec.rules[0].generate",
        ],
    );
    let role = refusal
        .split_once("ClusterRole: ")
        .unwrap()
        .1
        .rsplit_once(" (id")
        .unwrap()
        .0;
    assert!(lab.direct.create(&secret("s")).failed(403).contains(role));
    let role = lab.direct.create(&serde_json::from_str(role).unwrap()).ok();
    let (allowed, quoted) = (
        admin.create(&secret("s")).ok(),
        admin.create(&secret("quoted")).ok(),
    );
    await_object(&lab, &named("v1", "Secret", "s"));
    assert!(!await_status(&lab, &quoted, "no-quoting").contains("aHVzaA"));
    // A rule that does not synchronize needs no list of its downstreams.
    assert!(!(lab.direct.get(&path(&allowed)).ok().to_string()).contains("cannot follow"));

    // Only a known author's policy may write a role, and the webhook saw this one's.
    let role_of_tom = generating(
        &lab,
        "Policy",
        "r",
        &format!("apiVersion: {RBAC}, kind: Role, data: {{}}"),
    );
    lab.server.client(&plane.tom).create(&role_of_tom).ok();
    await_object(&lab, &named(RBAC, "Role", "r"));

    // The right to Secrets is not for a tenant's lookups.
    let mut peeking = lab.policy(
        "
- name: peek
  match: {any: [{resources: {kinds: [Service]}}]}
  context: [{name: s, apiCall: {urlPath: '/api/v1/namespaces/{ns}/secrets/s'}}]
  validate: {message: '{{ s.data.key }}', deny: {conditions: {all: [{key: '{{ s.kind }}', operator: Equals, value: Secret}]}}}",
    );
    peeking["kind"] = "Policy".into();
    admin.create(&peeking).ok();
    assert_mentions(
        admin.create(&service("s")).failed(403),
        &["may not use in admission"],
    );

    lab.direct.delete(&path(&role)).ok();
    // Kubernetes leaves the last rules in an aggregated role that selects nothing any more.
    let other = yaml("rules: [{apiGroups: [''], resources: [pods], verbs: [get]}]");
    let label = "rbac.kyverno.io/aggregate-to-background-controller";
    lab.direct
        .create(&labelled(
            with(named(RBAC, "ClusterRole", "other"), other),
            label,
            "true",
        ))
        .ok();
    assert_mentions(
        &await_status(&lab, &allowed, "RBACPermissionsGranted"),
        &[label],
    );
    lab.direct
        .create(&with(role, json!({"metadata": {"resourceVersion": null}})))
        .ok();
    eventually("the right is noticed", || {
        !lab.direct
            .get(&path(&allowed))
            .to_string()
            .contains("RBACPermissionsGranted")
    });
}

#[test]
fn a_namespaced_policy_does_only_what_its_author_could() {
    let secrets = "[{apiGroups: [''], resources: [secrets], verbs: [get, list, watch, create]}]";
    let lab = Lab::new()
        .firewalled()
        .with_values(json!({"extraRules": yaml(secrets)}));
    let rules = "
- {apiGroups: [kyverno.io], resources: [policies, cleanuppolicies], verbs: ['*']}
- {apiGroups: [''], resources: [configmaps], verbs: ['*']}
- {apiGroups: [''], resources: [serviceaccounts], verbs: [get]}
- {apiGroups: [''], resources: [limitranges], verbs: [get, list, update]}
- {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [get, create]}";
    grant(&lab, &lab.plane.guest, rules);
    lab.direct.create(&named("v1", "Secret", "hidden")).ok();
    let proxy = lab.serve().start();
    let (tenant, admin) = (proxy.client(&lab.plane.guest), proxy.client(&lab.plane.tom));
    let policy = |name, what: &str| generating(&lab, "Policy", name, what);
    let (map, quota) = (
        "apiVersion: v1, kind: ConfigMap, data: {}",
        "apiVersion: v1, kind: ResourceQuota, data: {}",
    );
    let on_secrets = policy("spy", map)
        .to_string()
        .replace("ServiceAccount", "Secret");
    let cleanup = yaml("spec: {schedule: '@yearly', match: {any: [{resources: {kinds: [Pod]}}]}}");
    let cleanup = with(named("kyverno.io/v2", "CleanupPolicy", "pods"), cleanup);
    for (refused, lack) in [
        (cleanup, "guest may not delete pods"),
        (
            policy("quota", quota),
            "guest may not create resourcequotas",
        ),
        (
            serde_json::from_str(&on_secrets).unwrap(),
            "guest may not get secrets",
        ),
    ] {
        assert_mentions(tenant.create(&refused).failed(403), &[lack]);
    }

    // What no look at the policy shows is checked when it runs.
    let with_context = |name, what, entry: &str| {
        let mut policy = policy(name, what);
        policy["spec"]["rules"][0]["context"] = json!([yaml(&lab.server.fill(entry))]);
        policy
    };
    let role = |resource| {
        format!(
            "apiVersion: {RBAC}, kind: Role, data: {{rules: [{{apiGroups: [''], resources: [{resource}], verbs: [get]}}]}}"
        )
    };
    let bound = |kind, name| {
        format!(
            "apiVersion: {RBAC}, kind: RoleBinding, data: {{roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: {kind}, name: {name}}}}}"
        )
    };
    let mut swapped = policy("swapped", &role("configmaps"));
    let swap = "{name: swap, match: {resources: {kinds: [Role], names: [swapped]}}, mutate: {patchesJson6902: '[{op: add, path: /rules/0/resources/-, value: pods}]'}}";
    swapped["spec"]["rules"]
        .as_array_mut()
        .unwrap()
        .push(yaml(swap));
    let probe = yaml(&lab.server.fill(
        "
spec:
  schedule: '@yearly'
  match: {any: [{resources: {kinds: [ConfigMap], names: [probed]}}]}
  context: [{name: s, apiCall: {urlPath: '/api/v1/namespaces/{ns}/secrets/hidden'}}]
  conditions: {all: [{key: '{{ s.type }}', operator: Equals, value: guess}]}",
    ));
    lab.direct.create(&config_map("probed", "blue")).ok();
    let probe = with(named("kyverno.io/v2", "CleanupPolicy", "probe"), probe);
    tenant.create(&probe).ok();
    let due = json!({"status": {"lastExecutionTime": "2001-01-01T00:00:00Z"}});
    lab.direct
        .merge(&format!("{}/status", path(&probe)), &due)
        .ok();
    let expiring = yaml(&lab.server.fill(
        "
spec:
  rules:
  - name: touch
    match: {any: [{resources: {kinds: [ServiceAccount], names: [default]}}]}
    mutate:
      mutateExistingOnPolicyUpdate: true
      targets: [{apiVersion: v1, kind: LimitRange, namespace: '{ns}', name: lasting}]
      patchStrategicMerge: {metadata: {labels: {touched: 'yes'}}}
  - name: expire
    match: {any: [{resources: {kinds: [LimitRange], operations: [UPDATE]}}]}
    mutate: {patchStrategicMerge: {metadata: {labels: {cleanup.kyverno.io/ttl: 1s}}}}",
    ));
    lab.direct
        .create(&named("v1", "LimitRange", "lasting"))
        .ok();
    let refused = [
        (
            with(named("kyverno.io/v1", "Policy", "expiring"), expiring),
            "guest may not delete limitranges lasting",
        ),
        (
            with_context(
                "variable",
                "apiVersion: v1, kind: '{{ k }}', data: {}",
                "{name: k, variable: {value: LimitRange}}",
            ),
            "guest may not create limitranges",
        ),
        (
            with_context(
                "copy",
                "apiVersion: v1, kind: ConfigMap, data: {data: {a: '{{ s.type }}'}}",
                "{name: s, apiCall: {urlPath: '/api/v1/namespaces/{ns}/secrets/hidden'}}",
            ),
            "guest may not get secrets hidden",
        ),
        (
            policy("reader", &role("secrets")),
            "guest may not escalate roles",
        ),
        (
            policy("viewer", &bound("ClusterRole", "view")),
            "guest may not bind clusterroles",
        ),
        (swapped, "nor get pods"),
    ];
    for (policy, _) in &refused {
        tenant.create(policy).ok();
    }
    let kept = policy("kept", &format!("synchronize: true, {map}"));
    tenant.create(&kept).ok();
    tenant.create(&policy("held", &role("configmaps"))).ok();
    // With no webhook, nobody sees who writes these.
    lab.direct.create(&policy("harmless", map)).ok();
    let unknown = lab.direct.create(&policy("quota", quota)).ok();
    for (policy, lack) in &refused {
        await_status(&lab, policy, lack);
    }
    await_status(&lab, &probe, "guest may not get secrets hidden");
    for made in [
        config_map("kept", ""),
        named(RBAC, "Role", "held"),
        config_map("harmless", ""),
    ] {
        await_object(&lab, &made);
    }
    assert_mentions(
        &await_status(&lab, &unknown, "RBACPermissionsGranted"),
        &["guest, who could have written it", "through kubegate"],
    );

    // Neither the tenant's leaving nor an administrator's label makes it the administrator's.
    lab.direct
        .delete(&path(&named(RBAC, "RoleBinding", "tenant")))
        .ok();
    admin
        .merge(&path(&unknown), &labelled(json!({}), "seen", "yes"))
        .ok();
    admin.delete(&path(&kept)).ok();
    eventually("what the policy generated goes with it", || {
        !lab.direct.exists(&path(&config_map("kept", "")))
    });
    std::thread::sleep(std::time::Duration::from_millis(2500));
    for absent in [
        named("v1", "ResourceQuota", "quota"),
        named("v1", "LimitRange", "variable"),
        config_map("copy", ""),
        named(RBAC, "Role", "reader"),
        named(RBAC, "Role", "swapped"),
        named(RBAC, "RoleBinding", "viewer"),
    ] {
        assert!(!lab.direct.exists(&path(&absent)), "{absent}");
    }
    admin
        .merge(
            &path(&unknown),
            &json!({"metadata": {"annotations": {"kubegate.io/adopted": "now"}}}),
        )
        .ok();
    await_object(&lab, &named("v1", "ResourceQuota", "quota"));
}

/// Each request adds its user to the ConfigMap `log`.
const LOGGING: &str = "
- name: log
  match: {any: [{resources: {kinds: [Service, Pod/exec, Pod/eviction, Deployment/scale], namespaces: ['{ns}'], operations: [CREATE, UPDATE, DELETE, CONNECT]}}]}
  mutate:
    targets: [{apiVersion: v1, kind: ConfigMap, namespace: '{ns}', name: log}]
    patchStrategicMerge: {data: {color: '{{ target.data.color }} {{ request.userInfo.username }}:{{ request.operation }}:{{ request.name }}'}}
";

#[test]
fn a_request_fires_its_rule_once_if_it_was_carried_out() {
    for has_webhook in [true, false] {
        let lab = Lab::new().with_client_certificates();
        let lab = if has_webhook { lab } else { lab.firewalled() };
        let _kubelet = lab.kubelet();
        let log = lab.direct.create(&config_map("log", "start")).ok();
        lab.direct.create(&deployment("d")).ok();
        let bad = "request.name == 'bad' || request.object.command == ['sh']";
        let proxy = lab.enforce(&deny_when(
            "bad",
            "{kinds: [Service, Pod/exec], operations: [CREATE, CONNECT]}",
            &format!("({bad})").replace("request.object.command", "(request.object.command || '')"),
        ));
        let [carol, tom] = lab.developers().map(|user| proxy.client(user));
        // It always fails, and its retries must not repeat the other rule.
        let failing = "
- name: fails
  match: {any: [{resources: {kinds: [Deployment/scale], namespaces: ['{ns}']}}]}
  generate: {apiVersion: v1, kind: ConfigMap, namespace: absent, name: c, data: {}}";
        let failing = with(
            lab.policy(failing),
            json!({"metadata": {"name": "failing"}}),
        );
        proxy.client(&lab.plane.admin).create(&failing).ok();
        let policy = with(
            lab.policy(LOGGING),
            json!({"metadata": {"name": "logging"}}),
        );
        proxy.client(&lab.plane.admin).create(&policy).ok();
        let mut expected = "start".to_owned();
        let mut logs = |entry: &str| {
            expected += &format!(" {entry}");
            let now = || lab.direct.get(&path(&log)).ok()["data"]["color"].clone();
            eventually(entry, || now().as_str().unwrap().contains(entry));
            assert_eq!(now(), expected);
        };
        let exec = |user, command: &str| {
            let target = format!("{PODS}/p/exec?stdout=true&command={command}");
            proxy.upgrade(user, Upgrade::WebSocket, &target, &[]).0
        };

        // At once after the policy, when the webhook is not yet registered for it.
        tom.create(&service("a")).ok();
        logs("tom:CREATE:a");
        for client in [&carol, &tom] {
            client
                .post(
                    &format!("{}?dryRun=All", collection(&service(""))),
                    &service("dry"),
                )
                .ok();
            client.create(&service("bad")).failed(403);
            client.create(&service("a")).failed(409);
        }
        assert_eq!(lab.developers().map(|user| exec(user, "sh")), [403; 2]);
        carol
            .merge(&path(&service("a")), &labelled(json!({}), "a", "b"))
            .ok();
        logs("carol:UPDATE:a");
        tom.merge(
            &format!("{}/scale", path(&deployment("d"))),
            &json!({"spec": {"replicas": 3}}),
        )
        .ok();
        logs("tom:UPDATE:d");
        std::thread::sleep(std::time::Duration::from_millis(700));
        assert_eq!(exec(&lab.plane.tom, "ls"), 101);
        logs("tom:CONNECT:p");
        let ghost = named("policy/v1", "Eviction", "ghost");
        tom.post(&format!("{PODS}/ghost/eviction"), &ghost)
            .failed(404);
        tom.post(
            &format!("{PODS}/p/eviction"),
            &named("policy/v1", "Eviction", "p"),
        )
        .ok();
        logs("tom:CREATE:p");
        lab.direct.create(&service("direct")).ok();
        if has_webhook {
            logs("admin:CREATE:direct");
            assert!(!await_status(&lab, &policy, "Ready").contains("RequestsSeen"));
        } else {
            await_status(&lab, &policy, "only writes through the proxy fire it");
        }
        tom.delete(&path(&service("a"))).ok();
        logs("tom:DELETE:a");
        if has_webhook {
            // Another replica's loss.
            let entry = format!(
                "{:.32}",
                hex::encode(Sha256::digest("ClusterPolicy logging"))
            );
            let dropped = with(
                named("v1", "ConfigMap", "kubegate-dropped-requests"),
                json!({"data": {entry: jiff::Timestamp::now().to_string()}}),
            );
            lab.direct
                .post(&CONFIG_MAPS.replace("{ns}", &proxy.home), &dropped)
                .ok();
            lab.direct
                .merge(&path(&policy), &labelled(json!({}), "a", "b"))
                .ok();
            await_status(&lab, &policy, "was dropped at");
        }
    }
}
