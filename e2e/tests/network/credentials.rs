//! Kubeconfigs that kubectl accepts, and those that it refuses.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

const WHOAMI: &str = "kubectl auth whoami -o 'jsonpath=<{.status.userInfo.username}>'";

/// Asserts that the server takes kubectl and kubegate alike for `name`.
#[track_caller]
fn assert_known_as(laptop: &Laptop, name: &str) {
    for command in [WHOAMI, &format!("{EXEC} {WHOAMI}")] {
        laptop.run(command).ends(0, &[&format!("<{name}>")]);
    }
    assert_mentions(&laptop.run("kubegate doctor").out, &["Kubernetes v1."]);
}

#[test]
fn tokens_and_authorities_are_read_as_kubectl_reads_them() {
    let lab = Lab::new();
    let junk = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let bundle = format!("{junk}{}", lab.plane.authority.pem());
    let wrapped: Vec<_> = (bundle.as_bytes().chunks(57))
        .map(|line| BASE64_STANDARD.encode(line) + "\r\n")
        .collect();
    let unchecked = json!({"certificate-authority-data": null, "insecure-skip-tls-verify": true});
    for (cluster, user, name) in [
        (
            json!({"certificate-authority-data": wrapped.concat()}),
            json!({}),
            "tom",
        ),
        (unchecked, json!({}), "tom"),
        (json!({}), json!({"tokenFile": "absent"}), "tom"),
        (json!({}), json!({"tokenFile": "empty"}), "tom"),
        (json!({}), json!({"tokenFile": "token"}), "guest"),
        (json!({}), json!({"client-key": "token"}), "tom"),
    ] {
        let laptop = laptop(&lab, &amended(&lab, &lab.plane.tom, cluster, user));
        laptop.home.write(".kube/empty", "");
        laptop.home.write(".kube/token", "token-of-guest\n");
        assert_known_as(&laptop, name);
    }
}

#[test]
fn an_expired_oidc_token_is_refreshed_and_written_back() {
    let lab = Lab::new();
    let account = lab.service_account("robot");
    let fresh = json!({"access_token": "a", "id_token": account.token, "refresh_token": "second"});
    // It wants the client's name in the form, and so refuses the first try.
    let tokens = Stub::https(&lab.plane.authority, move |request| {
        match ["refresh_token=first", "client_id=cli"].map(|part| request.contains(part)) {
            [true, true] => Answer::Json(200, fresh.clone()),
            _ => Answer::Json(401, json!({})),
        }
    });
    let metadata = json!({"token_endpoint": format!("{}/token", tokens.url())});
    let issuer = Stub::https(&lab.plane.authority, move |_| {
        Answer::Json(200, metadata.clone())
    });
    let config = json!({
        "id-token": format!("e30.{}.x", BASE64_STANDARD.encode(r#"{"exp":1000}"#)),
        "refresh-token": "first",
        "client-id": "cli",
        "idp-issuer-url": issuer.url(),
        "idp-certificate-authority-data": BASE64_STANDARD.encode(lab.plane.authority.pem()),
    });
    let user = json!({"token": null, "auth-provider": {"name": "oidc", "config": config}});
    let kubeconfig = amended(&lab, &account, json!({}), user);
    for command in [WHOAMI, &format!("{EXEC} {WHOAMI}")] {
        let laptop = laptop(&lab, &kubeconfig);
        laptop.run(command).ends(0, &[&account.name]);
        assert_mentions(&laptop.read(".kube/config"), &["second"]);
        let asked = tokens.requests().len();
        assert_known_as(&laptop, &account.name);
        assert_eq!(tokens.requests().len(), asked);
    }
}

#[test]
fn a_server_with_no_scheme_is_reached_over_tls() {
    let lab = Lab::new();
    let cluster = json!({"server": format!("127.0.0.1:{}", lab.server.port)});
    let kubeconfig = with_cluster(&lab, &lab.plane.kubegate, cluster);
    let proxy = lab.serve().by_hand().kubeconfig(&kubeconfig).start();
    proxy.client(&lab.plane.tom).get(CONFIG_MAPS).ok();
    (laptop(&lab, &kubeconfig).run(&format!("{EXEC} {WHOAMI}"))).ends(0, &["<kubegate>"]);
}

#[test]
fn the_servers_own_certificate_can_be_the_authority() {
    let lab = Lab::new();
    let maker = Laptop::with(&json!({}));
    let line = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out crt -subj /CN=api \
        -addext subjectAltName=IP:127.0.0.1";
    maker.run(line).ends(0, &[]);
    let self_signed = Pair {
        certificate: maker.read("crt"),
        key: maker.read("key"),
    };
    for served in [self_signed, lab.plane.authority.serving()] {
        let gateway = Gateway::start(&lab, &served);
        let trusting = |pem: &str| {
            let server = lab.server.at(gateway.port).trusting(pem);
            laptop(&lab, &server.kubeconfig(&lab.plane.tom))
        };
        assert_known_as(&trusting(&served.certificate), "tom");
        let misled = trusting(&lab.plane.authority.serving().certificate);
        misled.run(WHOAMI).ends(1, &["certificate"]);
        (misled.run(&format!("{EXEC} {WHOAMI}"))).ends(125, &["certificate"]);
    }
}

#[test]
fn certificates_of_version_1_and_on_p521_work_towards_the_server_and_towards_us() {
    let maker = Laptop::with(&json!({}));
    let script = "set -e
        for name in ca v1 v3; do openssl ecparam -name secp521r1 -genkey -out $name.key; done
        openssl req -x509 -key ca.key -subj /CN=old-ca -out ca.crt
        openssl genrsa -out rsa.key 2048
        echo extendedKeyUsage=clientAuth > v3.cnf
        sign() {
            name=$1; shift
            openssl req -new -key $name.key -subj /O=system:masters/CN=$name |
                openssl x509 -req -CA ca.crt -CAkey ca.key -set_serial 1 -sha512 -out $name.crt $@
        }
        sign v1; sign rsa; sign v3 -extfile v3.cnf";
    maker.run(script).ends(0, &[]);
    let authority = maker.home.path("ca.crt");
    let plane = Plane::start(&["--client-ca-file", &authority]);
    let lab = Lab::on(&plane);
    for name in ["v1", "rsa", "v3"] {
        let [certificate, key] = ["crt", "key"].map(|part| maker.read(&format!("{name}.{part}")));
        let user = User {
            name: name.to_owned(),
            pair: Some(Pair { certificate, key }),
            token: None,
        };
        let kubeconfig = lab.server.kubeconfig(&user);
        assert_known_as(&laptop(&lab, &kubeconfig), name);
        let serve = lab.serve().by_hand().kubeconfig(&kubeconfig);
        let proxy = serve.set("--client-ca", &authority).start();
        assert_mentions(&proxy.kubectl(&user, "auth whoami").ok(), &[name]);
        let url = format!("https://127.0.0.1:{}/api/v1/nodes", proxy.port);
        let line = format!("curl -sk --tls-max 1.2 --cert {name}.crt --key {name}.key {url}");
        maker.run(&line).ends(0, &["NodeList"]);
    }
}

#[test]
fn a_credential_plugin_runs_again_after_a_401() {
    let lab = Lab::new();
    let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "./login", "interactiveMode": "Never"});
    let user = json!({"token": null, "exec": plugin});
    let kubeconfig = amended(&lab, &lab.plane.tom, json!({}), user);
    let laptop = laptop(&lab, &kubeconfig);
    // Each run prints the next line of `tokens`.
    let script = r#"#!/bin/sh
        echo >> runs
        token=$(sed -n "$(wc -l < runs)p" tokens)
        echo "{\"kind\": \"ExecCredential\", \"status\": {\"token\": \"$token\"}}""#;
    laptop.home.write(".kube/login", script);
    laptop.set_mode(".kube/login", 0o700);
    let issue = |tokens: &str| {
        laptop.home.write("runs", "");
        laptop.home.write("tokens", tokens);
    };

    issue("stale\ntoken-of-tom");
    (laptop.run(&format!("{EXEC} {WHOAMI}"))).ends(0, &["<tom>"]);
    assert_eq!(laptop.read("runs"), "\n\n");
    issue("stale\ntoken-of-tom");
    assert_mentions(&laptop.run("kubegate doctor").out, &["Kubernetes v1."]);
    assert_eq!(laptop.read("runs"), "\n\n");
    issue("stale\nstale\nstale");
    (laptop.run(&format!("{EXEC} {WHOAMI}"))).ends(125, &["does not accept its credentials"]);
    assert_eq!(laptop.read("runs"), "\n\n");

    // The first token is revoked while the command runs, which never hears of it.
    let revoked = lab.service_account("revoked");
    issue(&format!("{}\ntoken-of-tom", revoked.token.unwrap()));
    let admin = lab.server.kubeconfig(&lab.plane.admin).to_string();
    laptop.home.write("admin", admin);
    let script = format!(
        "set -e; kubectl --kubeconfig admin delete serviceaccount revoked
        for _ in $(seq 120); do kubectl get --raw /api; [ $(wc -l < runs) = 2 ] && break; sleep 0.5; done
        {WHOAMI}"
    );
    laptop.home.write("script", script);
    (laptop.run(&format!("{EXEC} sh script"))).ends(0, &["<tom>"]);
}

#[test]
fn a_kubeconfig_that_kubectl_refuses_gets_an_error_that_names_the_field() {
    let lab = Lab::new();
    let other_key = BASE64_STANDARD.encode(lab.plane.authority.serving().key);
    for (cluster, user, cause) in [
        (
            json!({"server": "ftp://127.0.0.1:1"}),
            json!({}),
            "server: expected",
        ),
        (
            json!({"proxy-url": "socks4://me:hush@127.0.0.1:1"}),
            json!({}),
            "proxy-url: expected",
        ),
        (
            json!({"certificate-authority-data": "hush!"}),
            json!({}),
            "-data is not base64",
        ),
        (
            json!({"insecure-skip-tls-verify": true}),
            json!({}),
            "cannot go with",
        ),
        (json!({}), json!({"client-key-data": null}), "no client-key"),
        (
            json!({}),
            json!({"client-key-data": other_key}),
            "does not match",
        ),
        (
            json!({}),
            json!({"token": ["hush"]}),
            "token has the wrong type",
        ),
        (
            json!({}),
            json!({"token": "hush\nhush"}),
            "no header can hold",
        ),
        (
            json!({}),
            json!({"token": "hush", "username": "a"}),
            "cannot go with",
        ),
        (json!({}), json!({"tokenFile": "absent"}), "tokenFile"),
        (json!({}), json!({"as-groups": ["dev"]}), "need `as`"),
        (
            json!({}),
            json!({"auth-provider": {"name": "gcp"}}),
            "use a credential plugin",
        ),
    ] {
        let laptop = laptop(&lab, &amended(&lab, &lab.plane.carol, cluster, user));
        laptop.run(LIST).ends(1, &[]);
        let run = laptop.run("kubegate doctor").ends(2, &[cause]);
        assert!(!run.err.contains("hush"), "{}", run.err);
    }
}
