//! Start-up, outages and shutdown.

use serde_json::json;

use crate::support::*;

#[test]
fn writes_get_a_503_until_policies_are_loaded() {
    let lab = Lab::new();
    lab.direct.create(&lab.policy(NO_PINK)).ok();
    let own = lab.service_account("kubegate");
    let proxy = lab
        .serve()
        .kubeconfig(&lab.server.kubeconfig(&own))
        .start_unready();
    let client = proxy.client(&lab.plane.tom);
    assert_mentions(
        client.create(&config_map("c", "pink")).failed(503),
        &["polic"],
    );
    assert_eq!(proxy.admin("/readyz"), Some(503));
    client.get(CONFIG_MAPS).ok();

    lab.make_administrator(&own);
    eventually("it is ready", || proxy.admin("/readyz") == Some(200));
    client.create(&config_map("c", "pink")).denied_by("no-pink");
    assert_eq!(proxy.admin("/metrics"), Some(200));
}

#[test]
fn writes_get_a_503_while_the_server_is_away_and_policies_catch_up_after() {
    let lab = Lab::new().with_client_certificates();
    let mut relay = Relay::to(lab.server.port);
    let proxy = lab.serve().rules(NO_PINK).through(relay.port).start();
    let clients = lab.developers().map(|user| proxy.client(user));
    clients[0].create(&config_map("before", "blue")).ok();

    relay.cut();
    for client in &clients {
        assert_mentions(
            client.create(&config_map("c", "blue")).failed(503),
            &["API server"],
        );
        client
            .create(&named("v1", "Secret", "unmatched"))
            .failed(503);
    }
    assert_eq!(proxy.admin("/healthz"), Some(200));
    let missed = lab.policy(&deny_when("missed", "{kinds: [Secret]}", "`true`"));
    lab.direct
        .create(&with(missed, json!({"kind": "Policy"})))
        .ok();

    relay.restore();
    eventually("writes work again", || {
        clients[0].create(&config_map("c", "blue")).succeeded()
    });
    let secret = named("v1", "Secret", "s");
    let dry = format!("{}?dryRun=All", collection(&secret));
    eventually("the missed policy applies", || {
        clients[1].post(&dry, &secret).code == 403
    });
}

#[test]
fn an_open_watch_does_not_hold_up_shutdown_past_the_grace_period() {
    let lab = Lab::new();
    let mut proxy = lab.serve().set("--shutdown-grace", "1").start();
    let mut watch = proxy
        .client(&lab.plane.tom)
        .follow(&format!("{CONFIG_MAPS}?watch=true"));
    proxy.terminate();
    assert!(proxy.exit_status().success());
    assert_eq!(watch.next(), None);
}

#[test]
fn a_wrong_flag_or_certificate_stops_start_up_with_its_cause() {
    let lab = Lab::new();
    let (absent, prose) = (
        lab.files.path("absent.pem"),
        lab.files.write("prose.pem", "not a certificate\n"),
    );
    let other_key = lab
        .files
        .write("other.key", lab.plane.authority.serving().key);
    let taken = format!("127.0.0.1:{}", lab.server.port);
    let cases: [(_, &str, &[&str]); 11] = [
        ("--listen", "nowhere", &["--listen", "nowhere"]),
        ("--listen", &taken, &[&taken, "in use"]),
        ("--log-format", "xml", &["--log-format", "json"]),
        ("--exclude-resource", "Pod", &["--exclude-resource", "["]),
        ("--pod-controller", "Rollout", &["--pod-controller", "="]),
        ("--kubeconfig", &absent, &[&absent, "No such file"]),
        ("--tls-cert", &absent, &[&absent, "No such file"]),
        ("--tls-cert", &prose, &[&prose, "certificate"]),
        ("--tls-key", &prose, &[&prose, "key"]),
        ("--tls-key", &other_key, &[&other_key]),
        ("--client-ca", &prose, &[&prose, "certificate"]),
    ];
    for (flag, value, expected) in cases {
        assert_mentions(&lab.serve().by_hand().set(flag, value).refusal(), expected);
    }
}

#[test]
fn a_wrong_policy_file_stops_start_up_with_the_place_and_the_cause() {
    let lab = Lab::new();
    let misspelt = lab
        .policy(&NO_PINK.replace("pattern", "patern"))
        .to_string();
    let pasted = with(lab.policy(NO_PINK), json!({"apiVersion": null})).to_string();
    let cases: [(&str, &[&str]); 3] = [
        (
            "kind: ClusterPolicy\nspec:\n  rules: a: b\n",
            &["wrong.yaml", "3"],
        ),
        (&misspelt, &["wrong.yaml:1", "no-pink", "patern", "pattern"]),
        (&pasted, &["wrong.yaml:1", "apiVersion"]),
    ];
    for (content, expected) in cases {
        let file = lab.files.write("wrong.yaml", content);
        assert_mentions(&lab.serve().set("--policies", &file).refusal(), expected);
    }
    let absent = lab.files.path("absent");
    assert_mentions(
        &lab.serve().set("--policies", &absent).refusal(),
        &[&absent],
    );
}

#[test]
fn flags_come_from_the_environment_unless_the_command_line_gives_them() {
    let lab = Lab::new();
    let serve = lab.serve().rules(NO_PINK);
    let proxy = serve
        .env(
            "KUBEGATE_EXCLUDE_RESOURCE",
            "[ConfigMap,*,first]\n[ConfigMap,*,second]",
        )
        .env("KUBEGATE_NO_EVENTS", "1")
        .env("KUBEGATE_LISTEN", "nowhere")
        .env("KUBEGATE_CLIENT_CA_FROM_CLUSTER", "false")
        .env("KUBEGATE_WEBHOOK_URL", "")
        .env("KUBEGATE_PORT", "tcp://127.96.0.9:443")
        .env("KUBEGATE_WEBHOOK_SERVICE_HOST", "127.96.0.9")
        .start();
    let client = proxy.client(&lab.plane.tom);
    client.create(&config_map("first", "pink")).ok();
    client.create(&config_map("second", "pink")).ok();
    client
        .create(&config_map("third", "pink"))
        .denied_by("no-pink");
    let refusal = lab.serve().env("KUBEGATE_LOG_FORMAT", "xml").refusal();
    assert_mentions(&refusal, &["--log-format", "xml"]);
}
