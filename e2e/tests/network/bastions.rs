//! `proxy-url`, `HTTPS_PROXY` and `NO_PROXY`, beside kubectl's reading of them.

use std::io::{Read, Write};

use super::*;

const LOGIN: Option<&str> = Some("me:hush@1");
const LOGIN_IN_URL: &str = "me:hush%401";

/// The API server at an address that does not count as loopback, and still leads only there.
fn remote(lab: &Lab) -> Value {
    json!({"server": format!("https://0.0.0.0:{}", lab.server.port), "tls-server-name": "localhost"})
}

/// Reached only through `proxy_url`, whose other end resolves the name.
fn behind(lab: &Lab, proxy_url: &str) -> Value {
    json!({"server": format!("https://localhost:{}", lab.server.port), "proxy-url": proxy_url})
}

#[test]
fn serve_sends_reads_writes_and_tunnels_through_each_kind_of_proxy() {
    let lab = Lab::new();
    let _kubelet = lab.kubelet();
    for scheme in ["http", "https", "socks5"] {
        let bastion = Bastion::start(scheme, LOGIN, &lab.plane.authority);
        let cluster = behind(&lab, &bastion.url_with(LOGIN_IN_URL));
        let kubeconfig = with_cluster(&lab, &lab.plane.kubegate, cluster);
        let serve = lab.serve().by_hand().kubeconfig(&kubeconfig);
        let proxy = serve.env("NO_PROXY", "*").rules(NO_PINK).start();
        let server = format!("localhost:{}", lab.server.port);
        assert!(bastion.take_asked().contains(&server), "{scheme}");
        for user in lab.developers() {
            let (client, name) = (proxy.client(user), format!("{scheme}-{}", user.name));
            client.create(&config_map("c", "pink")).denied_by("no-pink");
            client.create(&config_map(&name, "blue")).ok();
            for upgrade in [Upgrade::Spdy, Upgrade::WebSocket] {
                bastion.take_asked();
                let exec = format!("{PODS}/p/exec?command=tar&stdin=true");
                let (code, mut tunnel) = proxy.upgrade(user, upgrade, &exec, &[]);
                assert_eq!(code, 101, "{scheme} {upgrade:?}");
                let mut echoed = [0; 4];
                tunnel.write_all(b"ping").unwrap();
                tunnel.read_exact(&mut echoed).unwrap();
                assert_eq!(&echoed, b"ping");
                assert!(bastion.take_asked().contains(&server), "{scheme}");
            }
        }
        // Our certificate must not come along.
        proxy.client(&User::default()).get(CONFIG_MAPS).failed(403);
        assert!(!proxy.log().contains("hush"));
    }
}

#[test]
fn every_command_takes_the_proxy_from_the_kubeconfig_or_the_environment() {
    let lab = Lab::new();
    let installed = lab.enforce(NO_PINK);
    let bastion = Bastion::start("http", None, &lab.plane.authority);
    let home = format!("--namespace {}", installed.home);
    lab.published_authority(&installed.home, "");
    for (cluster, variable) in [
        (behind(&lab, &bastion.url), String::new()),
        (remote(&lab), format!("HTTPS_PROXY={}", bastion.url)),
    ] {
        let laptop = laptop(&lab, &with_cluster(&lab, &lab.plane.admin, cluster));
        let manifest = config_map("c", "blue").to_string();
        laptop.home.write("map.json", manifest);
        for line in [
            LIST.to_owned(),
            format!("{EXEC} {LIST}"),
            "kubegate compare --policies policy.json -f map.json".to_owned(),
            "kubegate apply --cluster policy.json --resource map.json".to_owned(),
            format!("kubegate kubeconfig --print-ca {home}"),
            format!("kubegate doctor {home}"),
            format!("kubegate resume {home}"),
            format!("kubegate unregister --namespace {}", lab.namespace),
        ] {
            let run = laptop.run(&format!("{variable} {line}"));
            // `doctor` gives 1 for a finding, and 2 if it cannot look.
            let is_finding = line.contains("doctor") && run.status.code() == Some(1);
            assert!(run.status.success() || is_finding, "{line}: {run:?}");
            assert!(!bastion.take_asked().is_empty(), "{variable} {line}");
        }
    }
}

#[test]
fn the_environment_chooses_the_proxy_exactly_when_kubectl_does() {
    let lab = Lab::new();
    let bastion = Bastion::start("http", None, &lab.plane.authority);
    let socks = Bastion::start("socks5", None, &lab.plane.authority);
    let (url, port) = (&bastion.url, lab.server.port);
    let check = |laptop: &Laptop, variables: &str, is_proxied: bool| {
        for command in [LIST, &format!("{EXEC} {LIST}")] {
            laptop.run(&format!("{variables} {command}")).ends(0, &[]);
            let asked = [bastion.take_asked(), socks.take_asked()].concat();
            assert_eq!(!asked.is_empty(), is_proxied, "{variables} {command}");
        }
    };
    let far = laptop(&lab, &with_cluster(&lab, &lab.plane.tom, remote(&lab)));
    for (variables, is_proxied) in [
        (format!("https_proxy={}", url.replace("http://", "")), true),
        (format!("HTTPS_PROXY= https_proxy={url}"), true),
        (format!("HTTPS_PROXY={}", socks.url_with("un:wanted")), true),
        (format!("HTTP_PROXY={url} ALL_PROXY={url}"), false),
        (format!("HTTPS_PROXY={url} NO_PROXY='*'"), false),
        (format!("HTTPS_PROXY={url} no_proxy='a, 0.0.0.0/8'"), false),
        (format!("HTTPS_PROXY={url} NO_PROXY=0.0.0.0:{port}"), false),
        (format!("HTTPS_PROXY={url} NO_PROXY=0.0.0.0:1,.0.0"), true),
    ] {
        check(&far, &variables, is_proxied);
    }
    let near = laptop(&lab, &lab.server.kubeconfig(&lab.plane.tom));
    check(&near, &format!("HTTPS_PROXY={url}"), false);
}

#[test]
fn the_command_of_exec_reaches_the_temporary_proxy_directly() {
    let lab = Lab::new();
    let bastion = Bastion::start("http", None, &lab.plane.authority);
    let laptop = laptop(&lab, &lab.server.kubeconfig(&lab.plane.tom));
    let script = r#"echo $NO_PROXY $no_proxy; curl -sk $(grep -o "https://[0-9.:]*" $KUBECONFIG)"#;
    let variables = format!("https_proxy={} no_proxy=corp.example", bastion.url);
    let list = "corp.example,127.0.0.1";
    laptop
        .run(&format!("{variables} {EXEC} sh -c '{script}'"))
        .ends(0, &[&format!("{list} {list}"), "Unauthorized"]);
    assert_eq!(bastion.take_asked(), [""; 0]);
}

#[test]
fn a_proxy_that_refuses_is_named_and_never_gone_around() {
    let lab = Lab::new();
    for (scheme, cause) in [
        ("http", "authorization required"),
        ("socks5", "credentials"),
    ] {
        let bastion = Bastion::start(scheme, LOGIN, &lab.plane.authority);
        let cluster = behind(&lab, &bastion.url_with("me:hush-wrong"));
        let run = laptop(&lab, &with_cluster(&lab, &lab.plane.tom, cluster))
            .run(&format!("{EXEC} {LIST}"))
            .ends(125, &[&format!("the proxy {}", bastion.url), cause]);
        assert!(!run.err.contains("hush"));
    }
}

#[test]
fn a_new_context_keeps_the_proxy_unless_it_goes_to_a_port_forward() {
    let lab = Lab::new();
    let proxy = lab.enforce(NO_PINK);
    let bastion = Bastion::start("socks5", None, &lab.plane.authority);
    let cluster = with(remote(&lab), json!({"proxy-url": bastion.url}));
    let laptop = laptop(&lab, &with_cluster(&lab, &lab.plane.tom, cluster));
    laptop.home.write("ca.crt", lab.plane.authority.pem());
    for (host, is_proxied) in [("0.0.0.0", true), ("127.0.0.1", false)] {
        let server = format!("{host}:{}", proxy.port);
        let flags = "--ca-file ca.crt --tls-server-name localhost --use";
        let added = laptop.run(&format!("kubegate kubeconfig --server {server} {flags}"));
        assert_eq!(added.ends(0, &[]).err, "");
        bastion.take_asked();
        laptop
            .run("kubectl create configmap c --from-literal color=pink")
            .ends(1, &["kubegate denied the request"]);
        assert_eq!(bastion.take_asked().contains(&server), is_proxied);
    }
}

#[test]
fn a_policys_service_call_takes_the_proxy_from_the_environment() {
    let lab = Lab::new();
    let bastion = Bastion::start("http", LOGIN, &lab.plane.authority);
    let service = Stub::http(|_| Answer::Json(200, json!({"no": true})));
    let url = format!("http://0.0.0.0:{}/verdict", service.port);
    let rules = format!(
        "{}  context: [{{name: answer, apiCall: {{service: {{url: '{url}'}}}}}}]\n",
        deny_when("asks", "{kinds: [ConfigMap]}", "answer.no")
    );
    let serve = lab.serve().rules(&rules).set("--allow-service-url", &url);
    let proxy = (serve.env("http_proxy", &bastion.url_with(LOGIN_IN_URL))).start();
    let client = proxy.client(&lab.plane.tom);
    client.create(&config_map("c", "blue")).denied_by("asks");
    assert_eq!(bastion.take_asked(), [url]);
    assert_eq!(service.requests().len(), 1);
}
