//! The webhook and the native policies add up to one judge, whatever becomes of the webhook.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::{condition_of, denies};
use crate::support::*;

const WEBHOOK_CALLS: &str = "kubegate_requests_total{path=\"webhook\"";
const REGISTRATIONS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

/// With a firewall in front of the webhook, which is open at first.
fn behind_a_firewall(lab: &Lab, configure: impl FnOnce(Serve) -> Serve) -> (Proxy, Relay) {
    let port = free_port();
    let firewall = Relay::to(port);
    let serve = (lab
        .serve()
        .set("--webhook-listen", &format!("127.0.0.1:{port}")))
    .set(
        "--webhook-url",
        &format!("https://127.0.0.1:{}", firewall.port),
    );
    let proxy = configure(serve).start();
    await_webhook(lab, &proxy);
    (proxy, firewall)
}

pub(super) fn await_webhook(lab: &Lab, proxy: &Proxy) {
    eventually("the native policies stand by", || {
        proxy.metrics().contains("kubegate_backstop_active 0")
    });
    lab.plane.await_admission();
}

fn rules(all: &[Value]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": all})
}

fn renamed(policy: Value, suffix: &str, spec: Value) -> Value {
    let name = format!("{}-{suffix}", policy["metadata"]["name"].as_str().unwrap());
    with(policy, json!({"metadata": {"name": name}, "spec": spec}))
}

#[test]
fn only_a_write_that_a_rule_objects_to_calls_the_webhook() {
    let lab = Lab::new();
    let audits = lab.policy(&NO_PINK.replace("pink", "grey"));
    let audits = renamed(audits, "audit", json!({"validationFailureAction": "Audit"}));
    let (proxy, _firewall) =
        behind_a_firewall(&lab, |it| it.policy(&rules(&[lab.policy(NO_PINK), audits])));

    lab.direct.create(&config_map("good", "blue")).ok();
    assert_eq!(proxy.count(WEBHOOK_CALLS), 0);
    let denied = lab.direct.create(&config_map("bad", "pink"));
    proxy.logged(&[&denial_id(denied.failed(403)), "webhook"]);
    assert_eq!(proxy.count(WEBHOOK_CALLS), 1);
    lab.direct.create(&config_map("audited", "grey")).ok();
    proxy.logged(&["audited", "no-grey=fail"]);
    assert_eq!(proxy.count(WEBHOOK_CALLS), 2);
}

#[test]
fn with_every_replica_gone_good_writes_pass_and_bad_ones_do_not() {
    let lab = Lab::new();
    let lenient = renamed(
        lab.policy(&NO_PINK.replace("pink", "teal")),
        "lenient",
        json!({"failurePolicy": "Ignore"}),
    );
    let selecting = |color: &str, value: &str| {
        let rule = NO_PINK.replace("pink", color).replace(
            "namespaces: ['{ns}']",
            &format!(
                "namespaceSelector: {{matchLabels: {{{}: {value}}}}}",
                lab.namespace
            ),
        );
        renamed(lab.policy(&rule), color, json!({}))
    };
    let all = [
        lab.policy(NO_PINK),
        lenient,
        selecting("gold", "here"),
        selecting("lime", "elsewhere"),
    ];
    lab.direct
        .put(&labelled(namespace(&lab.namespace), &lab.namespace, "here"))
        .ok();
    let (proxy, _firewall) = behind_a_firewall(&lab, |it| it.policy(&rules(&all)));
    for color in ["pink", "teal", "gold"] {
        denial_id(lab.direct.create(&config_map("c", color)).failed(403));
    }
    drop(proxy);

    for color in ["blue", "lime"] {
        lab.direct.create(&config_map(color, color)).ok();
    }
    for color in ["pink", "teal", "gold"] {
        lab.direct.create(&config_map(color, color)).failed(500);
    }
}

#[test]
fn enforcement_moves_to_the_native_policies_and_back_with_writers_running() {
    let plane = super::own_plane();
    let lab = Lab::on(&plane);
    let (proxy, mut firewall) = behind_a_firewall(&lab, |it| it);
    let policy = with(
        lab.policy(NO_PINK),
        json!({"spec": {"failurePolicy": "Ignore", "webhookTimeoutSeconds": 2}}),
    );
    lab.direct.create(&policy).ok();
    let refusal = || {
        let reply = lab.direct.post(
            &format!("{CONFIG_MAPS}?dryRun=All"),
            &config_map("c", "pink"),
        );
        reply.body["message"]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    };
    eventually("the webhook denies", || refusal().contains("(id "));
    let direct_writes = |reason| condition_of(&lab, &policy, "DirectWritesJudged", reason);
    assert_mentions(
        &direct_writes("Judged"),
        &["rule no-pink: judged by webhook", "holds while"],
    );

    let is_done = AtomicBool::new(false);
    let write = |name: &str, client: &Client| {
        for number in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            client
                .create(&config_map(&format!("{name}-{number}"), "blue"))
                .ok();
            assert!(
                !client
                    .create(&config_map(&format!("{name}-bad"), "pink"))
                    .succeeded()
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| write("direct", &lab.server.client(&plane.tom)));
        scope.spawn(|| write("proxied", &proxy.client(&plane.tom)));
        let moves = scope.spawn(|| {
            firewall.swallow();
            eventually("a native policy denies", || {
                refusal().contains("ValidatingAdmissionPolicy")
            });
            eventually("the status says so", || {
                direct_writes("Judged").contains("judged by backstop")
            });
            eventually("the webhook is called for no rule", || {
                !lab.direct
                    .get(&format!("{REGISTRATIONS}/kubegate"))
                    .ok()
                    .to_string()
                    .contains("configmaps")
            });
            firewall.restore();
            eventually("the webhook denies again", || refusal().contains("(id "));
        });
        let outcome = moves.join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert_eq!(
        proxy
            .log()
            .matches("the native policies judge direct writes")
            .count(),
        1
    );
}

const NO_DEBUGGING: &str = "
- name: no-debugging
  match: {resources: {kinds: [Pod], namespaces: ['{ns}']}}
  validate: {message: no debugging, pattern: {spec: {containers: [{=(env): [{=(value): '!*debug*'}]}]}}}";

fn with_env(count: usize, last: &str) -> Value {
    let values = std::iter::repeat_n("quiet", count)
        .chain([last])
        .enumerate();
    let env =
        Value::from_iter(values.map(|(n, value)| json!({"name": format!("V{n}"), "value": value})));
    let container = json!({"name": "c", "image": "app:1", "env": env});
    with(pod("p"), json!({"spec": {"containers": [container]}}))
}

#[test]
fn an_object_too_large_for_a_match_condition_goes_to_the_webhook() {
    let lab = Lab::new();
    let (_proxy, _firewall) = behind_a_firewall(&lab, |it| it.rules(NO_DEBUGGING));
    denial_id(lab.direct.create(&with_env(3000, "debug")).failed(403));
    lab.direct.create(&with_env(3000, "quiet")).ok();
}

#[test]
fn a_policy_that_fails_open_still_sees_an_object_too_large_for_its_condition() {
    let lab = Lab::new();
    let lenient = renamed(
        lab.policy(NO_DEBUGGING),
        "lenient",
        json!({"failurePolicy": "Ignore"}),
    );
    let elsewhere = lab.policy(&NO_DEBUGGING.replace("{ns}", "elsewhere"));
    let (_proxy, _firewall) =
        behind_a_firewall(&lab, |it| it.policy(&rules(&[lenient, elsewhere])));
    denial_id(lab.direct.create(&with_env(3000, "debug")).failed(403));
}

#[test]
fn a_namespaces_own_policy_shows_no_other_rule_and_holds_up_no_other_namespace() {
    let lab = Lab::new();
    let own = format!("{}-tenant", lab.namespace);
    lab.direct.create(&namespace(&own)).ok();
    let tenant = |name: &str, rule: Value| {
        let rule = with(
            rule,
            json!({"name": "r", "match": {"resources": {"kinds": ["ConfigMap"]}}}),
        );
        let metadata = json!({"name": name, "namespace": own});
        with(
            lab.policy("[]"),
            json!({"kind": "Policy", "metadata": metadata, "spec": {"rules": [rule]}}),
        )
    };
    let counts = json!({"cel": {"expressions": [{"expression": "int(object.metadata.name) > 0"}]}});
    let marks = "[{op: add, path: /metadata/labels, value: {a: b}}]";
    let labels = "
- name: labels
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}
  mutate: {patchStrategicMerge: {data: {+(color): blue}}}";
    let all = [
        lab.policy(&[NO_PINK, labels].concat()),
        tenant("counts", json!({"validate": counts})),
        tenant("marks", json!({"mutate": {"patchesJson6902": marks}})),
    ];
    let (proxy, _firewall) = behind_a_firewall(&lab, |it| it.policy(&rules(&all)));

    let theirs = format!("/api/v1/namespaces/{own}/configmaps");
    let refused = lab.direct.post(&theirs, &config_map("c", "red"));
    assert!(
        !refused.succeeded() && !refused.to_string().contains("pink"),
        "{refused}"
    );
    let stored = lab.direct.post(&theirs, &config_map("1", "red")).ok();
    assert_eq!(stored["metadata"]["labels"]["a"], "b");
    drop(proxy);
    lab.direct.create(&config_map("c", "blue")).ok();
}

#[test]
fn behind_a_firewall_an_object_too_large_to_judge_is_denied_and_told_why() {
    let lab = Lab::new().with_client_certificates().firewalled();
    let proxy = lab.enforce(NO_DEBUGGING);
    eventually("a Pod is denied", || {
        denies(&lab.direct, &with_env(0, "debug"))
    });
    assert_mentions(
        lab.direct.create(&with_env(1500, "debug")).failed(403),
        &["no debugging"],
    );
    assert!(!denies(&lab.direct, &with_env(1500, "quiet")));
    let large = with_env(3000, "quiet");
    assert_mentions(
        lab.direct.create(&large).failed(403),
        &["no-debugging", "too long"],
    );
    proxy.client(&lab.plane.carol).create(&large).ok();
}

#[test]
fn a_wildcard_beside_a_variable_is_judged_natively() {
    let lab = Lab::new().firewalled();
    let _proxy = lab.enforce(
        "
- name: own-prefix
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}
  validate:
    deny:
      conditions:
        all: [{key: '{{ request.object.data.color }}', operator: NotEquals, value: '{{ request.namespace }}/*'}]",
    );
    eventually("it is enforced", || {
        denies(&lab.direct, &config_map("c", "other/a"))
    });
    assert!(!denies(
        &lab.direct,
        &config_map("c", &format!("{}/a", lab.namespace))
    ));
}

fn a_busy_object_stays_writable(lab: &Lab) {
    let proxy = lab.enforce(NO_PINK);
    let object = config_map("busy", "blue");
    lab.direct.create(&object).ok();
    let patch = |client: &Client, key: &str, value: &str| {
        client.merge(&path(&object), &json!({"data": {key: value}}))
    };
    let delegated = || proxy.count("kubegate_delegated_writes_total");
    let clients = lab.developers().map(|user| proxy.client(user));
    // The server judges a token's write in any case, so even an object just read is left to it.
    let is_delegated = |client: &Client| {
        let before = delegated();
        client.get(&path(&object)).ok();
        patch(client, "probe", "1").ok();
        delegated() > before
    };
    eventually("the proxy leaves a patch to the server", || {
        is_delegated(&clients[1])
    });
    eventually("it judges a certificate's patch itself", || {
        !is_delegated(&clients[0])
    });

    let is_done = AtomicBool::new(false);
    let replies = std::thread::scope(|scope| {
        for writer in ["a", "b", "c", "d"] {
            let (is_done, patch, client) = (&is_done, &patch, lab.server.client(&lab.plane.admin));
            scope.spawn(move || {
                for number in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    patch(&client, writer, &format!("{number}")).ok();
                }
            });
        }
        let replies =
            Vec::from_iter((0..24).map(|n| patch(&clients[n % 2], "ours", &n.to_string())));
        is_done.store(true, Ordering::Relaxed);
        replies
    });
    replies.into_iter().for_each(|reply| drop(reply.ok()));
    for client in &clients {
        std::thread::sleep(Duration::from_millis(1600));
        let denied = patch(client, "color", "pink");
        denied.denied_by("no-pink");
        assert!(!denied.failed(403).contains("admission"), "{denied}");
        proxy.logged(&[&denial_id(denied.failed(403))]);
    }
}

#[test]
fn a_busy_object_stays_writable_through_the_proxy() {
    a_busy_object_stays_writable(&Lab::new().with_client_certificates());
}

#[test]
fn a_busy_object_stays_writable_behind_a_firewall() {
    a_busy_object_stays_writable(&Lab::new().with_client_certificates().firewalled());
}

#[test]
fn the_proxy_judges_alone_once_the_registration_is_not_its_own() {
    let plane = super::own_plane();
    let lab = Lab::on(&plane);
    let proxy = lab.enforce(NO_PINK);
    let (client, object) = (proxy.client(&plane.tom), config_map("c", "blue"));
    lab.direct.create(&object).ok();
    let patch = |color: &str| {
        std::thread::sleep(Duration::from_millis(1600));
        client.merge(&path(&object), &json!({"data": {"color": color}}))
    };
    eventually("the proxy leaves a patch to the server", || {
        patch("blue").succeeded() && proxy.count("kubegate_delegated_writes_total") > 0
    });

    // With no right to write them, kubegate can neither restore this nor bind its native policies.
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/kubegate";
    let mut rights = lab.direct.get(role).ok();
    for rule in rights["rules"].as_array_mut().unwrap() {
        if rule["apiGroups"][0] == "admissionregistration.k8s.io" {
            rule["verbs"] = json!(["get", "list", "watch"]);
        }
    }
    lab.direct.put(&rights).ok();
    plane.await_admission();
    let never = json!([{"op": "replace", "path": "/webhooks/0/matchConditions/0/expression", "value": "false"}]);
    let registration = format!("{REGISTRATIONS}/kubegate");
    lab.direct
        .send(
            "PATCH",
            &registration,
            "application/json-patch+json",
            never.to_string(),
        )
        .ok();
    eventually("nothing stops a direct write", || {
        !denies(&lab.direct, &config_map("d", "pink"))
    });
    for _ in 0..3 {
        patch("pink").denied_by("no-pink");
    }
}
