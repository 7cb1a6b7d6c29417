//! GlobalContextEntries.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::support::*;

const ENTRIES: &str = "/apis/kyverno.io/v2/globalcontextentries";
/// Denies a ConfigMap whose color is in the list that its `source` names, as `entry.projection`.
const RULES: &str = r#"
- name: banned
  match: {any: [{resources: {kinds: [ConfigMap], names: [c], namespaces: ['{ns}']}}]}
  context: [{name: colors, globalReference: {name: '{{ request.object.data.source }}'}}]
  validate:
    message: 'one of {{ colors }}'
    deny: {conditions: {all: [{key: '{{ request.object.data.color }}', operator: AnyIn, value: '{{ colors }}'}]}}
"#;

fn entry(name: &str, source: Value, colors: &str) -> Value {
    let projections = json!({"projections": [{"name": "colors", "jmesPath": colors}]});
    let spec = json!({"spec": with(source, projections)});
    with(named("kyverno.io/v2", "GlobalContextEntry", name), spec)
}

fn watching(lab: &Lab, resource: &str) -> Value {
    json!({"kubernetesResource": {"version": "v1", "resource": resource, "namespace": lab.namespace}})
}

fn reading(entry: &str, color: &str) -> Value {
    let source = json!({"data": {"source": format!("{entry}.colors")}});
    with(config_map("c", color), source)
}

fn attempt(client: &Client, entry: &str, color: &str) -> Reply {
    client.post(&format!("{CONFIG_MAPS}?dryRun=All"), &reading(entry, color))
}

#[test]
fn entries_are_kept_apart_and_missing_or_stale_data_is_an_error() {
    let secrets =
        json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["list", "watch"]}]);
    let lab = Lab::new().with_values(json!({"extraRules": secrets}));
    let is_up = Arc::new(AtomicBool::new(true));
    let answers = Arc::clone(&is_up);
    let service = Stub::http(move |_| match answers.load(Ordering::SeqCst) {
        true => Answer::Json(200, json!({"banned": ["red"]})),
        false => Answer::Json(500, json!({})),
    });
    let allowed = format!("{}allowed", service.url());
    lab.direct.create(&lab.policy(RULES)).ok();
    let proxy = lab.serve().set("--allow-service-url", &allowed).start();
    let (admin, tom) = (proxy.client(&lab.plane.admin), proxy.client(&lab.plane.tom));
    let status = |name: &str| lab.direct.get(&format!("{ENTRIES}/{name}")).ok()["status"].clone();
    let await_status = |name: &str, part: &str| {
        eventually(part, || status(name).to_string().contains(part));
    };

    attempt(&tom, "maps", "pink").denied_by("there is no GlobalContextEntry maps");
    for client in [&admin, &lab.direct] {
        let refusal = client.post(ENTRIES, &entry("none", json!({}), "a")).body;
        assert_mentions(&refusal.to_string(), &["exactly one of"]);
    }
    let spec = json!({"rules": lab.policy(RULES)["spec"]["rules"]});
    let own = with(named("kyverno.io/v1", "Policy", "p"), json!({"spec": spec}));
    assert_mentions(
        tom.create(&own).failed(403),
        &["not available in a namespaced policy"],
    );

    let secret = json!({"stringData": {"color": "sesame"}});
    (lab.direct.create(&with(named("v1", "Secret", "s"), secret))).ok();
    lab.direct.create(&config_map("first", "pink")).ok();
    let polling = |url: &str| json!({"apiCall": {"service": {"url": url}, "refreshInterval": "1s", "retryLimit": 1}});
    let posting = json!({"apiCall": {"urlPath": "/api/v1/namespaces", "method": "POST"}});
    for entry in [
        entry("barred", polling(&format!("{}other", service.url())), "a"),
        entry("posts", posting, "a"),
        entry("absent", watching(&lab, "nothings"), "a"),
        entry("polled", polling(&allowed), "banned"),
        entry(
            "hidden",
            watching(&lab, "secrets"),
            "[].base64_decode(data.color)",
        ),
        entry(
            "maps",
            watching(&lab, "configmaps"),
            "[?kind == 'ConfigMap'].data.color",
        ),
    ] {
        admin.post(ENTRIES, &entry).ok();
    }
    // No wait: a write through the proxy is in force when it is answered.
    attempt(&tom, "maps", "pink").denied_by("one of [\"pink\"]");
    attempt(&lab.direct, "polled", "red").denied_by("banned");
    attempt(&lab.direct, "polled", "pink").ok();
    attempt(&tom, "barred", "blue").denied_by("--allow-service-url");
    attempt(&tom, "posts", "blue").denied_by("--allow-api-call");
    attempt(&tom, "absent", "blue").denied_by("is not loaded");
    attempt(&tom, "hidden", "sesame").denied_by("banned");
    let stranger = attempt(&proxy.client(&lab.plane.guest), "maps", "pink");
    assert!(!stranger.failed(403).contains("one of"));
    tom.create(&reading("hidden", "sesame")).denied_by("banned");
    let events = || {
        (lab.direct
            .get("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={ns}")
            .ok())
        .to_string()
    };
    eventually("the denial is told", || events().contains("withheld"));
    assert!(!(events() + &proxy.log()).contains("sesame"));

    lab.direct.put(&config_map("first", "green")).ok();
    eventually("the change is seen", || {
        attempt(&tom, "maps", "pink").succeeded()
    });
    attempt(&tom, "maps", "green").denied_by("banned");
    let laptop = Laptop::with(&lab.server.kubeconfig(&lab.plane.admin));
    let policy = lab.policy(&RULES.replace("banned", "local"));
    laptop.home.write("policy.json", policy.to_string());
    laptop
        .home
        .write("c.json", reading("maps", "green").to_string());
    (laptop
        .run("kubegate exec --policies policy.json -- kubectl create --dry-run=server -f c.json"))
    .ends(1, &["local: one of [\"green\"]"]);
    let emptied = json!({"spec": {"projections": [{"name": "colors", "jmesPath": "`[]`"}]}});
    admin.merge(&format!("{ENTRIES}/maps"), &emptied).ok();
    attempt(&tom, "maps", "green").ok();
    admin.delete(&format!("{ENTRIES}/maps")).ok();
    attempt(&tom, "maps", "green").denied_by("there is no GlobalContextEntry maps");

    await_status("polled", "lastRefreshTime");
    is_up.store(false, Ordering::SeqCst);
    await_status("polled", "HTTP 500");
    attempt(&tom, "polled", "pink").denied_by("is stale, last loaded");
    eventually("it is measured and told", || {
        let events = "/api/v1/namespaces/default/events?fieldSelector=reason=PolicyError,involvedObject.name=polled";
        proxy
            .metrics()
            .contains("kubegate_global_context_ready{entry=\"polled\"} 0")
            && lab.direct.get(events).ok().to_string().contains("HTTP 500")
    });
    is_up.store(true, Ordering::SeqCst);
    await_status("polled", "Succeeded");
    attempt(&tom, "polled", "pink").ok();
    assert!(service.requests().iter().all(|it| it.contains("/allowed")));
    let doctor = lab.kubegate("doctor", &proxy.home).text();
    assert_mentions(&doctor, &["GlobalContextEntry absent"]);

    // The last release's role has no right to entries. That must not look like an absent entry.
    let role = format!(
        "/apis/rbac.authorization.k8s.io/v1/clusterroles/kubegate-{}",
        proxy.home
    );
    let narrowed =
        (lab.direct.get(&role).ok().to_string()).replace("globalcontextentries", "others");
    lab.direct
        .put(&serde_json::from_str(&narrowed).unwrap())
        .ok();
    let account = lab.token_of(&proxy.home, "kubegate");
    eventually("the right is gone", || {
        !lab.server.client(&account).get(ENTRIES).succeeded()
    });
    let serve = lab.serve().rules(RULES).set("--namespace", &proxy.home);
    let second = serve.kubeconfig(&lab.server.kubeconfig(&account)).start();
    let reply = attempt(&second.client(&lab.plane.tom), "other", "pink");
    reply.denied_by("globalcontextentries.kyverno.io \"other\" is forbidden");
}

#[test]
fn an_entry_is_watched_again_after_its_watch_breaks() {
    let lab = Lab::new().proxy_only();
    let mut relay = Relay::to(lab.server.port);
    let proxy = lab.serve().rules(RULES).through(relay.port).start();
    let tom = proxy.client(&lab.plane.tom);
    let maps = entry("again", watching(&lab, "configmaps"), "[].data.color");
    proxy.client(&lab.plane.admin).post(ENTRIES, &maps).ok();
    attempt(&tom, "again", "pink").ok();

    relay.cut();
    lab.direct.create(&config_map("unseen", "pink")).ok();
    relay.restore();
    eventually("what it missed is seen", || {
        let reply = attempt(&tom, "again", "pink");
        reply.body.to_string().contains("one of")
    });
    lab.direct.delete(&format!("{ENTRIES}/again")).ok();
}
