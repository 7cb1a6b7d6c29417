//! Throttling, lost connections and outages between kubegate and the API server.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use super::*;

const STORED: &str = "GET /api/v1/namespaces/{ns}/configmaps/";

fn behind_gateway(lab: &Lab, serve: Serve) -> (Gateway, Proxy) {
    let gateway = Gateway::start(lab, &lab.plane.authority.serving());
    let proxy = serve.through(gateway.port).start();
    (gateway, proxy)
}

/// The header, which must agree with the `Status`.
#[track_caller]
fn retry_after(reply: &Reply) -> Option<u64> {
    let header = reply.headers.get("Retry-After");
    let seconds = header.map(|value| value.to_str().unwrap().parse().unwrap());
    assert_eq!(reply.body["details"]["retryAfterSeconds"].as_u64(), seconds);
    seconds
}

#[test]
fn a_throttled_read_of_ours_is_repeated_or_its_retry_after_passed_on() {
    let lab = Lab::new().proxy_only();
    let (gateway, proxy) = behind_gateway(&lab, lab.serve().rules(NO_PINK));
    let (client, stored) = (
        proxy.client(&lab.plane.tom),
        STORED.replace("{ns}", &lab.namespace),
    );
    let paint = |name: &str| {
        lab.direct.create(&config_map(name, "blue")).ok();
        let patch = json!({"data": {"color": "green"}});
        client.merge(&format!("{CONFIG_MAPS}/{name}"), &patch)
    };
    gateway.plan(
        &stored,
        &[Fault::Throttle(1), Fault::Throttle(0), Fault::Throttle(0)],
    );
    paint("brief").ok();
    assert_eq!(gateway.left(), 0);

    gateway.plan(&stored, &[Fault::Throttle(30); 10]);
    let reply = paint("long");
    reply.failed(429);
    assert_eq!(retry_after(&reply), Some(30));

    gateway.plan(&stored, &[Fault::Throttle(0); 100]);
    assert_eq!(paint("endless").code, 429);
    assert!(gateway.left() >= 80, "{}", gateway.left());
}

#[test]
fn a_preview_or_a_lookup_rides_out_a_429_and_a_lost_connection() {
    let lab = Lab::new().proxy_only();
    let lookup = "{name: found, apiCall: {urlPath: '/api/v1/namespaces/{ns}/configmaps?limit=7'}}";
    let rule = deny_when(
        "asks",
        "{kinds: [ConfigMap]}",
        "found.kind != 'ConfigMapList'",
    );
    let serve = lab.serve().rules(&format!("{rule}  context: [{lookup}]\n"));
    let (gateway, proxy) = behind_gateway(&lab, serve.flag("--always-preview"));
    for (name, request) in [("preview", "dryRun=All"), ("lookup", "limit=7")] {
        gateway.plan(request, &[Fault::HangUp, Fault::Throttle(1)]);
        let client = proxy.client(&lab.plane.tom);
        client.create(&config_map(name, "blue")).ok();
        assert_eq!(gateway.left(), 0, "{name}");
    }
}

#[test]
fn only_a_request_that_stored_nothing_is_asked_for_again() {
    let lab = Lab::new().proxy_only();
    let (gateway, proxy) = behind_gateway(&lab, lab.serve().rules(NO_PINK));
    let client = proxy.client(&lab.plane.tom);
    // One is judged, and one streams past.
    for (kind, resource) in [("ConfigMap", "configmaps"), ("Secret", "secrets")] {
        let path = format!("/api/v1/namespaces/{}/{resource}", lab.namespace);
        gateway.plan(
            &format!("POST {path}?fieldManager=real\n"),
            &[Fault::HangUp],
        );
        let object =
            json!({"kind": kind, "metadata": {"generateName": "once-"}, "data": {"color": "blue"}});
        let reply = client.post(&format!("{path}?fieldManager=real"), &object);
        assert_mentions(reply.failed(503), &["may or may not have been stored"]);
        assert_eq!(retry_after(&reply), None);
        assert_eq!(
            lab.direct.get(&path).ok()["items"]
                .as_array()
                .unwrap()
                .len(),
            1
        );
    }
    gateway.plan("limit=7", &[Fault::HangUp; 2]);
    let reply = client.get(&format!("{CONFIG_MAPS}?limit=7"));
    reply.failed(503);
    assert_eq!(retry_after(&reply), Some(1));
}

#[test]
fn a_get_survives_a_load_balancer_that_has_forgotten_its_connections() {
    let lab = Lab::new().with_client_certificates();
    let relay = Relay::to(lab.server.port);
    let proxy = lab.serve().through(relay.port).start();
    for user in lab.developers() {
        let client = proxy.client(user);
        client.get(CONFIG_MAPS).ok();
        relay.forget();
        client.get(CONFIG_MAPS).ok();
    }
}

#[test]
fn in_an_outage_each_request_gets_a_status_and_the_log_stays_short() {
    let lab = Lab::new().with_client_certificates();
    let mut relay = Relay::to(lab.server.port);
    let proxy = lab.serve().rules(NO_PINK).through(relay.port).start();
    let secrets = "/api/v1/namespaces/{ns}/secrets";
    let url = format!("https://127.0.0.1:{}{secrets}?watch=1", proxy.port);
    let mut watch = Command::new("curl")
        .args([
            "-skNi",
            "--noproxy",
            "*",
            "-H",
            "Authorization: Bearer token-of-tom",
        ])
        .arg(url.replace("{ns}", &lab.namespace))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    lab.direct.create(&named("v1", "Secret", "s")).ok();
    read_until(watch.stdout.as_mut().unwrap(), "ADDED");
    let before = proxy.log().lines().count();
    relay.cut();
    assert!(
        watch.wait().unwrap().success(),
        "the watch did not end cleanly"
    );

    for user in lab.developers() {
        for client in [proxy.client(user), proxy.client(user).http1()] {
            for _ in 0..25 {
                for reply in [client.get(secrets), client.create(&config_map("c", "blue"))] {
                    assert_mentions(reply.failed(503), &["cannot reach the API server"]);
                    assert_eq!(retry_after(&reply), Some(1));
                }
            }
        }
    }
    let log = proxy.log();
    assert!(log.lines().count() - before < 40, "{log}");
    assert_mentions(&log, &["cannot reach the API server"]);

    // The refusal is ready before the body has come, and the connection must outlive both.
    let body = vec![b' '; 2 << 20];
    let mut stream = proxy.begin_post(&lab.plane.tom, secrets, body.len());
    read_until(&mut stream, "\"Failure\"}");
    stream.write_all(&body).unwrap();
    stream
        .write_all(b"GET /api HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .unwrap();
    assert_mentions(&read_until(&mut stream, "\r\n"), &["503"]);
}

#[test]
fn a_request_to_a_server_that_has_gone_silent_gets_a_status() {
    let lab = Lab::new();
    let relay = Relay::to(lab.server.port);
    let proxy = lab.serve().through(relay.port).start();
    let client = proxy.client(&lab.plane.tom);
    client.get(CONFIG_MAPS).ok();
    relay.answer_new(false);
    relay.stall();
    let reply = client.get(CONFIG_MAPS);
    assert_mentions(reply.failed(503), &["cannot reach the API server"]);
}

fn read_until(stream: &mut impl Read, end: &str) -> String {
    let (mut text, mut byte) = (String::new(), [0]);
    while !text.ends_with(end) {
        (stream.read_exact(&mut byte)).unwrap_or_else(|error| panic!("{error} after {text:?}"));
        text.push(byte[0].into());
    }
    text
}
