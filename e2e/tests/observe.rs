//! `serve --observe`, alone and beside another engine.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

const REGISTRATION: &str = "/apis/admissionregistration.k8s.io/v1";
const WOULD_DENY: &str = "kubegate would deny this request";
/// Not idempotent, so it shows if it ran on another engine's result.
const TALLY: &str = "
- name: tally
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}'], names: ['tally-*']}}]}
  mutate: {patchStrategicMerge: {data: {color: '{{ request.object.data.color }}+'}}}
";

fn keep_rule() -> String {
    let resources = "{kinds: [ConfigMap], namespaces: ['{ns}'], operations: [DELETE]}";
    deny_when("keep", resources, "request.oldObject.data.color == 'gold'")
}

fn counts(proxy: &Proxy, metric: &str, values: [&str; 3]) -> [u32; 3] {
    let page = proxy.metrics();
    values.map(|value| {
        let start = format!("kubegate_observed_{metric}=\"{value}\"}} ");
        let count = page.lines().find_map(|line| line.strip_prefix(&start));
        count.map_or(0, |count| count.parse().unwrap())
    })
}

fn disagreements(proxy: &Proxy) -> [u32; 3] {
    counts(
        proxy,
        "disagreements_total{kind",
        ["would_deny", "would_allow", "would_mutate"],
    )
}

#[track_caller]
fn warned(reply: Reply, parts: &[&str]) -> Value {
    assert_mentions(&reply.warnings(), parts);
    reply.ok()
}

#[test]
fn every_write_arrives_as_it_was_sent() {
    let lab = Lab::new().with_client_certificates().proxy_only();
    let no_exec = deny_when("no-exec", "{kinds: [Pod/exec]}", "`true`");
    let rules = [NO_PINK, TALLY, &keep_rule(), &no_exec].concat();
    let proxy = lab
        .serve()
        .rules(&rules)
        .flag("--observe")
        .webhook()
        .start();
    let (carol, tom) = (proxy.client(&lab.plane.carol), proxy.client(&lab.plane.tom));

    let denial = carol.create(&config_map("a", "pink"));
    let id = denial_id(&denial.warnings());
    assert_eq!(
        warned(denial, &[WOULD_DENY, "pink is taken"])["data"]["color"],
        "pink"
    );
    proxy.logged(&[
        &id,
        "observed",
        "would=\"deny\"",
        "no-pink=fail",
        "pink is taken",
    ]);
    proxy.logged(&[&id, "WARN", "would_deny"]);
    let mutation = tom.create(&config_map("tally-1", "red"));
    let stored = warned(
        mutation,
        &["would mutate", "/tally would change data.color"],
    );
    assert_eq!(stored["data"]["color"], "red");
    assert_eq!(tom.create(&config_map("b", "gold")).warnings(), "");
    assert_eq!(disagreements(&proxy), [1, 0, 1]);
    assert_eq!(
        counts(&proxy, "requests_total{would", ["allow", "deny", "mutate"]),
        [1, 1, 1]
    );

    // Protobuf, both ways.
    let created = proxy.kubectl(
        &lab.plane.tom,
        "create configmap tally-2 --from-literal=color=red",
    );
    assert_mentions(&created.ok(), &["Warning: kubegate would mutate"]);
    assert_eq!(disagreements(&proxy), [1, 0, 2]);

    let target = format!("{CONFIG_MAPS}/tally-1?fieldManager=a%2Db");
    warned(
        carol.merge(&target, &json!({"data": {"more": "x"}})),
        &["would mutate"],
    );
    warned(
        carol.delete(&format!("{CONFIG_MAPS}?labelSelector=%21x")),
        &[WOULD_DENY, "keep"],
    );
    assert_eq!(lab.direct.get(CONFIG_MAPS).ok()["items"], json!([]));
    let is_real = |event: &Value| !event["requestURI"].as_str().unwrap().contains("dryRun");
    let audited = lab.audited(CONFIG_MAPS, |event| {
        event["verb"] == "deletecollection" && is_real(event)
    });
    for (verb, ending) in [
        ("patch", "?fieldManager=a%2Db"),
        ("deletecollection", "?labelSelector=%21x"),
    ] {
        let sent = Vec::from_iter(
            audited
                .iter()
                .filter(|event| event["verb"] == verb && is_real(event)),
        );
        assert_eq!(sent.len(), 1, "{sent:?}");
        assert!(sent[0]["requestURI"].as_str().unwrap().ends_with(ending));
        assert!(!sent[0].to_string().contains("judged"), "{}", sent[0]);
    }

    let _kubelet = lab.kubelet();
    let exec = format!("{PODS}/p/exec?command=sh&stdout=true");
    assert_eq!(
        proxy.upgrade(&lab.plane.carol, Upgrade::Spdy, &exec, &[]).0,
        101
    );
    proxy.logged(&["observed", "no-exec=fail"]);

    let page = proxy.metrics();
    assert_mentions(&page, &[r#"rule="no-pink",path="proxy",outcome="fail""#]);
    for enforced in ["kubegate_requests_total{", "kubegate_decisions_total{"] {
        assert!(!page.contains(enforced), "{page}");
    }
}

#[test]
fn what_cannot_be_judged_gets_the_servers_own_answer() {
    let lab = Lab::new().proxy_only();
    let proxy = lab.serve().rules(NO_PINK).flag("--observe").start();
    let (tom, target) = (proxy.client(&lab.plane.tom), format!("{CONFIG_MAPS}/c"));
    tom.create(&config_map("c", "blue")).ok();
    let repeated = r#"{"data": {"a": "1"}, "data": {"color": "pink"}}"#;
    let stored = warned(
        tom.send("PATCH", &target, MERGE, repeated),
        &["could not judge", "duplicate field"],
    );
    assert_eq!(stored["data"]["color"], "pink");
    warned(
        tom.merge(&format!("{target}?a=b;c"), &json!({})),
        &["could not judge"],
    );
    assert_mentions(&proxy.metrics(), &["would=\"unjudged\"} 2"]);

    let large = config_map("d", &"x".repeat(3 << 20)).to_string();
    let stranger = lab.service_account("stranger");
    let pink = config_map("e", "pink").to_string();
    for (user, path, body) in [
        (&lab.plane.tom, CONFIG_MAPS, large.as_str()),
        (&lab.plane.tom, CONFIG_MAPS, "{"),
        (&lab.plane.tom, "/api/v1/namespaces/{ns}/nothings", "{}"),
        (&stranger, CONFIG_MAPS, &pink),
        (&stranger, CONFIG_MAPS, "{"),
    ] {
        let [through, direct] = [&*proxy, &lab.server]
            .map(|to| to.client(user).send("POST", path, JSON, body.to_owned()));
        assert!(!direct.succeeded());
        assert_eq!(
            (through.to_string(), through.warnings()),
            (direct.to_string(), String::new())
        );
    }

    let powerless = lab.server.kubeconfig(&stranger);
    let unready = lab
        .serve()
        .rules(NO_PINK)
        .flag("--observe")
        .kubeconfig(&powerless)
        .start_unready();
    let reply = unready
        .client(&lab.plane.tom)
        .create(&config_map("f", "pink"));
    warned(reply, &["has not loaded its policies"]);
}

#[test]
fn a_write_does_not_wait_out_lookups_that_hang() {
    let lab = Lab::new().proxy_only();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", silent.local_addr().unwrap());
    let rule = |name: &str| {
        let context =
            format!("  context: [{{name: said, apiCall: {{service: {{url: '{url}{name}'}}}}}}]");
        format!(
            "
- name: {name}
  match: {{any: [{{resources: {{kinds: [ConfigMap], namespaces: ['{{ns}}']}}}}]}}
{context}
  validate: {{message: m, pattern: {{data: {{color: '{{{{ said }}}}'}}}}}}"
        )
    };
    let serve = lab.serve().flag("--observe");
    let serve = serve.set("--allow-service-url", &url);
    let proxy = serve.rules(&["one", "two"].map(rule).concat()).start();
    let reply = (proxy.client(&lab.plane.tom)).create(&config_map("c", "blue"));
    warned(reply, &["no verdict within"]);
}

#[test]
fn a_write_that_finds_no_room_passes_unjudged() {
    let lab = Lab::new().proxy_only();
    let proxy = lab.serve().rules(NO_PINK).flag("--observe").start();
    let tom = &lab.plane.tom;
    let large = config_map("c", &"x".repeat(200 << 10));
    // Stalled uploads hold one user's whole share, until they are let through themselves.
    eventually("the room has run out", || {
        let _stalled = [(); 4].map(|()| proxy.begin_post(tom, CONFIG_MAPS, 3 << 20));
        let reply = proxy
            .client(tom)
            .post(&format!("{CONFIG_MAPS}?dryRun=All"), &large);
        let warnings = reply.warnings();
        assert!(reply.ok()["data"] == large["data"]);
        warnings.contains("could not judge this request: kubegate is holding too many")
    });
}

/// Stands in for Kyverno. It denies pink, green and the delete of gold, and tallies all but `tally-missed`.
fn other_engine(lab: &Lab) -> Stub {
    let stub = Stub::https(&lab.plane.authority, |text| {
        let review: Value = serde_json::from_str(text.split_once("\r\n\r\n").unwrap().1).unwrap();
        let request = &review["request"];
        let name = request["name"].as_str().unwrap_or_default();
        let allowed = match request["object"]["data"]["color"].as_str() {
            Some(color) => !["pink", "green"].contains(&color),
            None => request["oldObject"]["data"]["color"] != "gold",
        };
        let mut response = json!({"uid": request["uid"], "allowed": allowed});
        if let Some(color) = request["object"]["data"]["color"].as_str()
            && name.starts_with("tally-")
            && name != "tally-missed"
        {
            let patch = json!([{"op": "add", "path": "/data/color", "value": format!("{color}+")}]);
            response["patchType"] = "JSONPatch".into();
            response["patch"] = BASE64_STANDARD.encode(patch.to_string()).into();
        }
        Answer::Json(
            200,
            with(
                review.clone(),
                json!({"request": null, "response": response}),
            ),
        )
    });
    let hook = json!({
        "name": "other.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": stub.url(), "caBundle": BASE64_STANDARD.encode(lab.plane.authority.pem())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": lab.namespace}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["*"]}],
    });
    let configuration = json!({"metadata": {"name": "other"}, "webhooks": [hook]});
    lab.direct
        .post(
            &format!("{REGISTRATION}/mutatingwebhookconfigurations"),
            &configuration,
        )
        .ok();
    eventually("the other engine is live", || {
        !lab.direct
            .post(
                &format!("{CONFIG_MAPS}?dryRun=All"),
                &config_map("c", "pink"),
            )
            .succeeded()
    });
    stub
}

#[test]
fn agreement_with_a_live_engine_is_measured() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).proxy_only();
    let _other = other_engine(&lab);
    let proxy = lab
        .serve()
        .rules(&[NO_PINK, TALLY, &keep_rule()].concat())
        .flag("--observe")
        .start();
    let client = proxy.client(&plane.tom);

    let gold = config_map("c", "gold");
    client.create(&gold).ok();
    for reply in [
        client.create(&config_map("d", "pink")),
        client.merge(&path(&gold), &json!({"data": {"color": "pink"}})),
        client.apply(&config_map("d", "pink")),
        client.delete(&path(&gold)),
        client.delete(CONFIG_MAPS),
    ] {
        assert_mentions(reply.failed(400), &["other.example.com"]);
        assert_mentions(&reply.warnings(), &[WOULD_DENY]);
    }
    let stored = warned(
        client.create(&config_map("tally-1", "red")),
        &["would mutate"],
    );
    assert_eq!(stored["data"]["color"], "red+");
    assert_eq!(
        counts(&proxy, "requests_total{would", ["allow", "deny", "mutate"]),
        [1, 5, 1]
    );
    assert_eq!(disagreements(&proxy), [0, 0, 0]);

    assert_eq!(client.create(&config_map("e", "green")).warnings(), "");
    proxy
        .kubectl(&plane.tom, "create configmap e --from-literal=color=green")
        .fails_with("other.example.com");
    proxy.logged(&["WARN", "other.example.com denied what kubegate would allow"]);
    client.create(&config_map("tally-missed", "red")).ok();
    proxy.logged(&[
        "WARN",
        "lacks kubegate's change at data.color",
        "tally-missed",
    ]);
    assert_eq!(disagreements(&proxy), [0, 2, 1]);
}

#[test]
fn an_observer_leaves_the_cluster_and_an_enforcer_alone() {
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane).proxy_only();
    let home = lab.home();
    let serve = || {
        lab.serve()
            .set("--namespace", &home)
            .webhook()
            .flag("--backstop")
    };
    let observe = || serve().flag("--observe").start();
    let listed = |collection: &str| lab.direct.get(collection).ok()["items"].clone();
    let registrations = || {
        [
            "validatingwebhookconfigurations",
            "mutatingwebhookconfigurations",
            "validatingadmissionpolicybindings",
        ]
        .map(|resource| {
            listed(&format!("{REGISTRATION}/{resource}"))
                .as_array()
                .unwrap()
                .len()
        })
    };

    let observer = observe();
    let admin = observer.client(&plane.admin);
    let policy = with(lab.policy(NO_PINK), json!({"spec": {"background": true}}));
    admin.create(&policy).ok();
    let generating = lab.policy(
        "[{name: g, match: {any: [{resources: {kinds: [ConfigMap], names: [stored]}}]},
          generate: {apiVersion: v1, kind: ConfigMap, namespace: '{ns}', name: made,
            generateExisting: true, data: {data: {color: blue}}}}]",
    );
    let generating = with(generating, json!({"metadata": {"name": "generating"}}));
    lab.direct.create(&generating).ok();
    let is_generated = || lab.direct.exists(&format!("{CONFIG_MAPS}/made"));
    let invalid = lab.policy(&deny_when("r", "{kinds: [Secret]}", "no_such(@)"));
    let invalid = with(invalid, json!({"metadata": {"name": "invalid"}}));
    warned(admin.create(&invalid), &[WOULD_DENY, "no_such"]);
    admin.delete(&path(&invalid)).ok();
    let pink = config_map("c", "pink");
    let dry = format!("{CONFIG_MAPS}?dryRun=All");
    eventually("the policy is loaded", || {
        admin.post(&dry, &pink).warnings().contains(WOULD_DENY)
    });
    admin.create(&config_map("stored", "pink")).ok();
    assert_mentions(&lab.kubegate("doctor", &home).ok(), &["only observes"]);
    lab.published_authority(&home, "");
    assert_eq!(registrations(), [0, 0, 0]);
    assert!(lab.direct.get(&path(&policy)).ok()["status"].is_null());
    for collection in [
        &format!("/apis/coordination.k8s.io/v1/namespaces/{home}/leases"),
        "/apis/wgpolicyk8s.io/v1alpha2/policyreports",
        "/api/v1/events?fieldSelector=reason=PolicyViolation",
    ] {
        assert_eq!(listed(collection), json!([]), "{collection}");
    }

    assert!(!is_generated());

    // An enforcer leads beside it, and what that leaves behind outlasts a new observer.
    let address = format!("127.0.0.1:{}", free_port());
    let at_address = || {
        serve()
            .set("--webhook-listen", &address)
            .set("--webhook-url", &format!("https://{address}"))
    };
    let enforcer = at_address().start();
    eventually("the enforcer registers", || registrations() == [2, 1, 1]);
    eventually("its webhook judges", || {
        lab.direct.post(&dry, &pink).to_string().contains("(id ")
    });
    eventually("it generates", is_generated);
    drop((observer, enforcer));
    let _observer = at_address().flag("--observe").start();
    let allowed = lab.direct.post(&dry, &pink);
    warned(allowed, &["only observes"]);
    assert_eq!(registrations(), [2, 1, 1]);
}
