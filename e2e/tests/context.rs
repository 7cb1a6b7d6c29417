//! What rules may look up, and what happens when a lookup fails.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::json;

use crate::support::*;

/// Denies a ConfigMap whose color is what the context entry `banned` gives at `field`.
fn banning(entry: &str, field: &str) -> String {
    let condition = format!("request.object.data.color == banned{field}");
    format!(
        "{}  context: [{{name: banned, {entry}}}]",
        deny_when("banned", "{kinds: [ConfigMap], names: ['c*']}", &condition)
    )
}

#[test]
fn a_config_map_entry_follows_its_config_map() {
    let lab = Lab::new();
    let proxy = lab.enforce(&banning(
        "configMap: {name: settings, namespace: '{ns}'}",
        ".data.color",
    ));
    let client = proxy.client(&lab.plane.tom);
    let attempt = |color| {
        client.post(
            &format!("{CONFIG_MAPS}?dryRun=All"),
            &config_map("c", color),
        )
    };
    attempt("blue").denied_by("settings");
    lab.direct.create(&config_map("settings", "pink")).ok();
    eventually("the ConfigMap is found", || attempt("blue").succeeded());
    attempt("pink").denied_by("banned");
    lab.direct.put(&config_map("settings", "blue")).ok();
    eventually("the change is seen", || attempt("pink").succeeded());
    attempt("blue").denied_by("banned");
}

#[test]
fn an_api_call_reads_what_the_caller_may_not() {
    let lab = Lab::new();
    let proxy = lab.enforce(&banning("apiCall: {urlPath: '/api/v1/nodes/{{ request.namespace }}', jmesPath: metadata.labels.color, default: grey}", ""));
    let client = proxy.client(&lab.plane.tom);
    client.create(&config_map("c", "grey")).denied_by("banned");
    let node = lab
        .direct
        .create(&labelled(
            named("v1", "Node", &lab.namespace),
            "color",
            "pink",
        ))
        .ok();
    client.get(&path(&node)).failed(403);
    client.create(&config_map("c", "pink")).denied_by("banned");
    client.create(&config_map("c", "grey")).ok();
}

#[test]
fn a_namespaced_policy_reads_only_its_own_namespace() {
    let lab = Lab::new();
    let other = Lab::on(lab.plane);
    lab.direct.create(&config_map("source", "ours")).ok();
    other.direct.create(&config_map("source", "theirs")).ok();
    let proxy = lab.serve().start();
    let client = proxy.client(&lab.plane.tom);
    let policy = lab.policy("
- name: copy
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  context: [{name: found, apiCall: {urlPath: '/api/v1/namespaces/{ns}/configmaps/{{ request.object.data.color }}'}}]
  mutate: {patchStrategicMerge: {data: {copied: '{{ found.data.color }}'}}}");
    client.create(&with(policy, json!({"kind": "Policy"}))).ok();
    assert_eq!(
        client.create(&config_map("c", "source")).ok()["data"]["copied"],
        "ours"
    );
    for escape in [
        "../../OTHER/configmaps/source",
        "%2e%2e/%2e%2e/OTHER/configmaps/source",
        "..%2F..%2FOTHER%2Fconfigmaps%2Fsource",
    ] {
        let reply = client.create(&config_map("d", &escape.replace("OTHER", &other.namespace)));
        assert!(!reply.failed(403).contains("theirs"), "{reply}");
    }
}

#[test]
fn a_service_is_called_only_if_allowed_and_needed_and_never_with_a_token() {
    let lab = Lab::new();
    let own = lab.service_account("kubegate");
    lab.make_administrator(&own);
    let service = Stub::https(&lab.plane.authority, |_| {
        Answer::Json(200, json!({"color": "pink"}))
    });
    let call = json!({"method": "POST", "data": [{"key": "name", "value": "{{ request.name }}"}],
        "service": {"url": format!("{}colors/banned", service.url()), "caBundle": lab.plane.authority.pem()}});
    let mut policy = lab.policy(&banning(&format!("apiCall: {call}"), ".color"));
    let unused = json!({"name": "unused", "apiCall": call});
    policy["spec"]["rules"][0]["context"]
        .as_array_mut()
        .unwrap()
        .push(unused);
    let serve = || {
        lab.serve()
            .policy(&policy)
            .kubeconfig(&lab.server.kubeconfig(&own))
    };

    for closed in [
        serve(),
        serve().set("--allow-service-url", &format!("{}sizes/", service.url())),
    ] {
        closed
            .start()
            .client(&lab.plane.tom)
            .create(&config_map("c", "blue"))
            .denied_by("--allow-service-url");
    }
    assert_eq!(service.requests(), [""; 0]);

    let proxy = serve()
        .set("--allow-service-url", &format!("{}colors/", service.url()))
        .start();
    let client = proxy.client(&lab.plane.tom);
    client
        .create(&config_map("c1", "pink"))
        .denied_by("rule banned failed");
    let requests = service.requests();
    assert_eq!(requests.len(), 1, "{requests:?}");
    assert_mentions(&requests[0], &["POST /colors/banned ", r#"{"name":"c1"}"#]);
    assert!(
        !requests[0].to_lowercase().contains("authorization"),
        "{requests:?}"
    );
    client.create(&config_map("c2", "blue")).ok();
}

#[test]
fn a_lookup_that_fails_overflows_or_hangs_follows_the_failure_policy() {
    let lab = Lab::new().proxy_only();
    let service = Stub::http(|request| match request.split(' ').nth(1).unwrap() {
        "/c-fails" => Answer::Json(500, json!("grey")),
        "/c-overflows" => Answer::Json(200, json!("x".repeat(4 << 20))),
        _ => Answer::Endless("\""),
    });
    let policy = lab.policy(&banning(
        &format!(
            "apiCall: {{service: {{url: '{}{{{{ request.name }}}}'}}}}",
            service.url()
        ),
        "",
    ));
    let serve = |policy| {
        lab.serve()
            .policy(policy)
            .set("--allow-service-url", &service.url())
            .start()
    };
    let lenient = with(policy.clone(), json!({"spec": {"failurePolicy": "Ignore"}}));
    let (failing, ignoring) = (serve(&policy), serve(&lenient));
    for name in ["c-fails", "c-overflows", "c-hangs"] {
        failing
            .client(&lab.plane.tom)
            .create(&config_map(name, "blue"))
            .denied_by("banned");
    }
    let reply = ignoring
        .client(&lab.plane.tom)
        .create(&config_map("c-fails", "blue"));
    assert_mentions(&reply.warnings(), &["banned", "500"]);
    reply.ok();
}

#[test]
fn a_mutated_and_previewed_write_makes_each_call_once_and_the_next_write_makes_it_anew() {
    let lab = Lab::new().proxy_only();
    let (direct, calls) = (lab.direct.clone(), AtomicU32::new(0));
    let service = Stub::http(move |_| {
        let calls = calls.fetch_add(1, Ordering::SeqCst) + 1;
        // The second write loses a race, and is judged all over again.
        if calls == 2 {
            let rival = labelled(json!({}), "rival", "yes");
            direct.merge(&format!("{CONFIG_MAPS}/c"), &rival).ok();
        }
        Answer::Json(200, json!(format!("call-{calls}")))
    });
    let call = format!("apiCall: {{service: {{url: '{}'}}}}", service.url());
    let rules = format!(
        "{}
- name: stamp
  match: {{any: [{{resources: {{kinds: [ConfigMap]}}}}]}}
  context: [{{name: stamp, {call}}}]
  mutate: {{patchStrategicMerge: {{data: {{stamp: '{{{{ stamp }}}}'}}}}}}",
        banning(&call, "")
    );
    let serve = lab.serve().rules(&rules).flag("--always-preview");
    let proxy = serve.set("--allow-service-url", &service.url()).start();
    let client = proxy.client(&lab.plane.tom);
    for (color, calls) in [("blue", 1), ("green", 2), ("grey", 3)] {
        let stored = client.apply(&config_map("c", color)).ok();
        assert_eq!(stored["data"]["stamp"], format!("call-{calls}"));
        assert_eq!(service.requests().len(), calls);
    }
}

#[test]
fn a_namespaced_policy_is_not_given_what_a_cluster_policy_looked_up() {
    let lab = Lab::new().proxy_only();
    let other = Lab::on(lab.plane);
    other.direct.create(&config_map("source", "theirs")).ok();
    let theirs = format!(
        "/api/v1/namespaces/{}/configmaps/{{{{ request.object.data.color }}}}",
        other.namespace
    );
    let call = format!("apiCall: {{urlPath: '{theirs}'}}");
    // Mutation comes first, so the answer is at hand when the Policy validates.
    let copy = format!(
        "
- name: copy
  match: {{any: [{{resources: {{kinds: [ConfigMap]}}}}]}}
  context: [{{name: found, {call}}}]
  mutate: {{patchStrategicMerge: {{data: {{copied: '{{{{ found.data.color }}}}'}}}}}}"
    );
    let proxy = lab.enforce(&copy);
    let client = proxy.client(&lab.plane.tom);
    let stored = client.create(&config_map("c1", "source")).ok();
    assert_eq!(stored["data"]["copied"], "theirs");
    let policy = lab.policy(&banning(&call, ".data.color"));
    client.create(&with(policy, json!({"kind": "Policy"}))).ok();
    let reply = client.create(&config_map("c2", "source"));
    reply.denied_by("only its own namespace");
}
