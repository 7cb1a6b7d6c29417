//! Both HTTP versions, watches, followed logs and tunnels.

use std::io::{Read, Write};

use http::Version;
use serde_json::Value;

use crate::support::*;

fn event(line: Option<String>) -> (String, String) {
    let event: Value = serde_json::from_str(&line.expect("the watch ended")).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    (
        text(&event["type"]),
        text(&event["object"]["data"]["color"]),
    )
}

#[test]
fn writes_and_watches_work_over_both_http_versions() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(NO_PINK);
    let (carol, tom) = (proxy.client(&lab.plane.carol), proxy.client(&lab.plane.tom));
    for (writer, watcher, version) in [
        (carol.http1(), tom.http1(), Version::HTTP_11),
        (tom, carol, Version::HTTP_2),
    ] {
        let mut watch = watcher.follow(&format!("{CONFIG_MAPS}?watch=true"));
        let denial = writer.create(&config_map("c", "pink"));
        denial.denied_by("no-pink");
        assert_eq!(denial.version, version);
        writer.create(&config_map("c", "blue")).ok();
        assert_eq!(event(watch.next()), ("ADDED".into(), "blue".into()));
        writer.delete(&format!("{CONFIG_MAPS}/c")).ok();
        assert_eq!(event(watch.next()), ("DELETED".into(), "blue".into()));
    }
}

#[test]
fn more_watches_than_the_servers_stream_limit_do_not_starve_a_write() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(NO_PINK);
    for user in lab.developers() {
        let watched = format!(
            "{CONFIG_MAPS}?watch=true&fieldSelector=metadata.name%3D{}",
            user.name
        );
        let client = proxy.client(user);
        let watches: Vec<_> = (0..70).map(|_| client.follow(&watched)).collect();
        client.create(&config_map(&user.name, "blue")).ok();
        for mut watch in watches {
            assert_eq!(event(watch.next()).0, "ADDED");
        }
    }
}

#[test]
fn a_followed_log_arrives_before_it_ends() {
    let lab = Lab::new().with_client_certificates();
    let _kubelet = lab.kubelet();
    let proxy = lab.serve().start();
    for user in lab.developers() {
        let mut log = proxy
            .client(user)
            .follow(&format!("{PODS}/p/log?follow=true"));
        assert_eq!(log.next().unwrap(), "started");
    }
}

#[test]
fn tunnels_carry_opaque_bytes() {
    let lab = Lab::new().with_client_certificates();
    let _kubelet = lab.kubelet();
    let proxy = lab.serve().start();
    let sent: Vec<u8> = (0..=255).cycle().take(20_000).collect();
    for user in lab.developers() {
        for upgrade in [Upgrade::Spdy, Upgrade::WebSocket] {
            for target in [
                "exec?command=tar&stdin=true",
                "attach?stdout=true",
                "portforward?ports=80",
            ] {
                let (code, mut tunnel) =
                    proxy.upgrade(user, upgrade, &format!("{PODS}/p/{target}"), &[]);
                assert_eq!(code, 101, "{upgrade:?} {target}");
                let mut echoed = vec![0; sent.len()];
                tunnel.write_all(&sent).unwrap();
                tunnel.read_exact(&mut echoed).unwrap();
                assert!(echoed == sent, "{upgrade:?} {target}");
            }
        }
    }
}

#[test]
fn exec_is_a_connect_whether_it_arrives_as_get_or_post() {
    let lab = Lab::new().with_client_certificates();
    let kubelet = lab.kubelet();
    let proxy = lab.enforce(&deny_when(
        "no-shell",
        "{kinds: [Pod/exec], operations: [CONNECT]}",
        "request.object.command == ['sh', '-i']",
    ));
    for upgrade in [Upgrade::Spdy, Upgrade::WebSocket] {
        let exec = |command| {
            proxy
                .upgrade(
                    &lab.plane.carol,
                    upgrade,
                    &format!("{PODS}/p/exec?stdout=true&{command}"),
                    &[],
                )
                .0
        };
        assert_eq!(exec("command=sh&command=-i"), 403, "{upgrade:?}");
        assert_eq!(exec("command=ls"), 101, "{upgrade:?}");
    }
    proxy
        .kubectl(&lab.plane.tom, "exec p -- sh -i")
        .fails_with("no-shell");
    let reached = kubelet.requests();
    assert!(
        reached.len() == 2 && reached.iter().all(|request| request.contains("command=ls")),
        "{reached:?}"
    );
}
