//! Through the proxy a caller is who they would be without it, and has the same rights.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn review(client: &Client) -> Reply {
    client.create(&json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}))
}

fn identity(client: &Client) -> Value {
    let user = &review(client).ok()["status"]["userInfo"];
    json!([user["username"], user["uid"], user["groups"]])
}

#[test]
fn the_server_sees_the_same_user_as_it_would_directly() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.serve().start();
    let both = User {
        token: lab.plane.tom.token.clone(),
        ..lab.plane.carol.clone()
    };
    for user in [
        &lab.plane.carol,
        &lab.plane.tom,
        &lab.plane.admin,
        &lab.service_account("robot"),
        &both,
    ] {
        let through = identity(&proxy.client(user));
        assert_eq!(through, identity(&lab.server.client(user)));
        assert_eq!(through[0], user.name);
    }
}

#[test]
fn a_token_is_forwarded_and_a_certificate_is_impersonated() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(NO_PINK);
    for user in lab.developers() {
        proxy
            .client(user)
            .create(&config_map(&user.name, "blue"))
            .ok();
    }
    let events = lab.audited(CONFIG_MAPS, |event| event["objectRef"]["name"] == "tom");
    let mut writers: Vec<_> = events
        .iter()
        .filter(|event| event["verb"] == "create")
        .map(|event| {
            json!([
                event["user"]["username"],
                event["impersonatedUser"]["username"]
            ])
        })
        .collect();
    writers.dedup();
    assert_eq!(
        writers,
        [json!([proxy.account(), "carol"]), json!(["tom", null])]
    );
}

#[test]
fn rules_see_who_is_calling() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce("
- name: who
  match: {any: [{resources: {kinds: [ConfigMap]}, clusterRoles: [cluster-admin]}]}
  validate: {message: \"<{{ request.userInfo.username }}|{{ request.userInfo.groups[0] }}>\", deny: {}}");
    let admin_by_token = lab.service_account("boss");
    lab.make_administrator(&admin_by_token);
    let as_dev = |user, name| {
        proxy
            .client(user)
            .header("Impersonate-User", name)
            .header("Impersonate-Group", "dev")
    };
    for (client, seen) in [
        (proxy.client(&lab.plane.carol), "<carol|dev>"),
        (proxy.client(&lab.plane.tom), "<tom|dev>"),
        (as_dev(&lab.plane.admin, "dana"), "<dana|dev>"),
        (as_dev(&admin_by_token, "erin"), "<erin|dev>"),
        (as_dev(&admin_by_token, "fay"), "<fay|dev>"),
        (
            proxy.client(&admin_by_token),
            ":boss|system:serviceaccounts>",
        ),
    ] {
        client.create(&config_map("c", "blue")).denied_by(seen);
    }
}

#[test]
fn impersonation_needs_the_callers_own_right_to_it() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.serve().start();
    let deputy = lab
        .plane
        .authority
        .user(&format!("deputy-{}", lab.namespace), "deputies", HOUR);
    let right = json!({"rules": [{"apiGroups": [""], "resources": ["users"], "resourceNames": ["dana"], "verbs": ["impersonate"]}]});
    lab.direct
        .create(&with(
            named("rbac.authorization.k8s.io/v1", "ClusterRole", &deputy.name),
            right,
        ))
        .ok();
    lab.direct
        .create(&binding(
            "ClusterRoleBinding",
            &deputy.name,
            &deputy.name,
            json!({"kind": "User", "name": deputy.name}),
        ))
        .ok();
    eventually("the right is in force", || {
        review(
            &lab.server
                .client(&deputy)
                .header("Impersonate-User", "dana"),
        )
        .succeeded()
    });

    assert_mentions(
        &proxy.kubectl(&deputy, "auth whoami --as dana").ok(),
        &["dana"],
    );
    let as_dana = proxy.client(&deputy).header("Impersonate-User", "dana");
    for refused in [
        proxy.client(&deputy).header("Impersonate-User", "admin"),
        proxy
            .client(&lab.plane.carol)
            .header("Impersonate-User", "dana"),
        proxy
            .client(&lab.plane.tom)
            .header("Impersonate-User", "dana"),
        as_dana.header("Impersonate-Group", "system:masters"),
        as_dana.header("Impersonate-Uid", "0"),
        as_dana.header("Impersonate-Extra-Scopes", "all"),
    ] {
        assert_mentions(review(&refused).failed(403), &["impersonate"]);
    }
    let group_alone = proxy
        .client(&lab.plane.carol)
        .header("Impersonate-Group", "system:masters");
    assert!(!group_alone.get("/api/v1/nodes").succeeded());
}

#[test]
fn a_caller_with_no_valid_credential_borrows_none() {
    let lab = Lab::new();
    let proxy = lab.enforce(NO_PINK);
    let anonymous = proxy.client(&User::default());
    anonymous.get("/version").ok();
    assert_mentions(
        anonymous.get(CONFIG_MAPS).failed(403),
        &["system:anonymous"],
    );
    assert_mentions(
        anonymous.create(&config_map("c", "blue")).failed(403),
        &["system:anonymous"],
    );
    anonymous
        .header("Impersonate-User", "admin")
        .get(CONFIG_MAPS)
        .failed(403);

    let mistyped = proxy.client(&User::with_token("tom", "not-a-token"));
    mistyped.get(CONFIG_MAPS).failed(401);
    mistyped.create(&config_map("c", "blue")).failed(401);

    let stranger = proxy.client(&Authority::new().user("admin", "system:masters", HOUR));
    let reply = stranger.try_send("GET", CONFIG_MAPS, "", "");
    assert!(reply.ok().is_none_or(|reply| reply.code == 401));
}

#[test]
fn an_anonymous_caller_with_rights_is_judged_as_anonymous() {
    let lab = Lab::new();
    let proxy = lab.enforce(&deny_when(
        "sign-in",
        "{kinds: [ConfigMap]}",
        "request.userInfo.username == 'system:anonymous'",
    ));
    lab.direct
        .create(&binding(
            "RoleBinding",
            "open",
            "cluster-admin",
            json!({"kind": "User", "name": "system:anonymous"}),
        ))
        .ok();
    let anonymous = proxy.client(&User::default());
    eventually("the binding is in force", || {
        anonymous.get(CONFIG_MAPS).succeeded()
    });
    anonymous
        .create(&config_map("c", "blue"))
        .denied_by("sign-in");
}

#[test]
fn naming_identity_headers_in_connection_does_not_shed_the_identity() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.serve().start();
    let client = proxy
        .client(&lab.plane.carol)
        .http1()
        .header("Connection", "Impersonate-User, Impersonate-Group");
    assert_eq!(
        identity(&client),
        identity(&lab.server.client(&lab.plane.carol))
    );
    let shed = proxy
        .client(&lab.plane.tom)
        .http1()
        .header("Connection", "Authorization");
    assert_mentions(shed.get(CONFIG_MAPS).failed(403), &["system:anonymous"]);
}

#[test]
fn a_caller_without_the_right_learns_nothing_of_policies_or_objects() {
    let lab = Lab::new().with_client_certificates().proxy_only();
    let lookups = Stub::http(|_| Answer::Json(200, json!(true)));
    let rules = [
        deny_when(
            "hidden-rule",
            "{kinds: [ConfigMap, Pod/exec, Pod/eviction]}",
            "called",
        ),
        format!(
            "  context: [{{name: called, apiCall: {{service: {{url: '{}'}}}}}}]",
            lookups.url()
        ),
    ];
    let proxy = lab
        .serve()
        .rules(&rules.concat())
        .set("--allow-service-url", &lookups.url())
        .start();
    lab.direct.create(&config_map("present", "blue")).ok();
    for user in [
        &lab.plane.guest,
        &lab.plane.authority.user("visitor", "guests", HOUR),
    ] {
        let attempts = |client: Client| {
            let mut replies = vec![
                client.create(&config_map("new", "pink")),
                client.delete(CONFIG_MAPS),
                client.post(&format!("{PODS}/p/exec?command=ls"), &json!({})),
                client.post(
                    &format!("{PODS}/p/eviction"),
                    &named("policy/v1", "Eviction", "p"),
                ),
            ];
            for name in ["present", "absent"] {
                replies.extend(Form::UPDATES.map(|form| form.write(&client, name, "pink")));
                replies.push(client.delete(&format!("{CONFIG_MAPS}/{name}")));
            }
            replies
                .iter()
                .map(|reply| reply.failed(403).to_owned())
                .collect::<Vec<_>>()
        };
        assert_eq!(
            attempts(proxy.client(user)),
            attempts(lab.server.client(user))
        );
    }
    assert_eq!(lookups.requests(), [""; 0]);
}

#[test]
fn a_caller_who_may_write_but_not_read_is_judged_against_the_stored_object() {
    let lab = Lab::new();
    let proxy = lab.enforce(&deny_when(
        "stay-pink",
        "{kinds: [ConfigMap]}",
        "request.oldObject.data.color == 'pink'",
    ));
    let right = json!({"rules": [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["patch", "delete", "deletecollection"]}]});
    lab.direct
        .create(&with(
            named(
                "rbac.authorization.k8s.io/v1",
                "ClusterRole",
                &lab.namespace,
            ),
            right,
        ))
        .ok();
    lab.direct
        .create(&binding(
            "RoleBinding",
            "blind",
            &lab.namespace,
            json!({"kind": "User", "name": "guest"}),
        ))
        .ok();
    let [pink, blue, green] = ["pink", "blue", "green"]
        .map(|color| path(&lab.direct.create(&config_map(color, color)).ok()));
    let (client, patch) = (
        proxy.client(&lab.plane.guest),
        json!({"data": {"size": "s"}}),
    );
    eventually("the binding is in force", || {
        client.merge(&blue, &patch).succeeded()
    });
    client.get(&blue).failed(403);
    client.merge(&pink, &patch).denied_by("stay-pink");
    client.delete(&pink).denied_by("stay-pink");
    client.delete(&blue).ok();
    client
        .delete(&format!(
            "{CONFIG_MAPS}?fieldSelector=metadata.name%3Dgreen"
        ))
        .ok();
    assert!(!lab.direct.exists(&green));
}

#[test]
fn a_token_may_arrive_as_a_websocket_protocol() {
    let lab = Lab::new();
    let _kubelet = lab.kubelet();
    let proxy = lab.enforce(&deny_when(
        "no-shell-for-tom",
        "{kinds: [Pod/exec]}",
        "request.userInfo.username == 'tom' && request.object.command[0] == 'sh'",
    ));
    let exec = |user: &User, command: &str| {
        let token = BASE64_URL_SAFE_NO_PAD.encode(user.token.as_ref().unwrap());
        let protocol = format!("base64url.bearer.authorization.k8s.io.{token}");
        proxy
            .upgrade(
                &User::default(),
                Upgrade::WebSocket,
                &format!("{PODS}/p/exec?stdout=true&command={command}"),
                &[&protocol],
            )
            .0
    };
    assert_eq!(exec(&lab.plane.tom, "ls"), 101);
    assert_eq!(exec(&lab.plane.tom, "sh"), 403);
    assert_eq!(exec(&lab.plane.guest, "ls"), 403);
}

#[test]
fn a_certificate_that_expires_stops_working_on_its_open_connection() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.serve().start();
    let client = proxy.client(
        &lab.plane
            .authority
            .user("temp", "dev", Duration::from_secs(8)),
    );
    client.get(CONFIG_MAPS).ok();
    eventually("the certificate expires", || {
        !client.get(CONFIG_MAPS).succeeded()
    });
    client.get(CONFIG_MAPS).failed(401);
}

#[test]
fn our_own_token_is_reloaded_when_it_rotates() {
    let lab = Lab::new().with_client_certificates();
    let [old, new] = ["old", "new"].map(|name| lab.service_account(name));
    lab.make_administrator(&old);
    lab.make_administrator(&new);
    let mut kubeconfig = lab.server.kubeconfig(&old);
    kubeconfig["users"][0]["user"] =
        json!({"tokenFile": lab.files.write("token", old.token.as_ref().unwrap())});
    let proxy = lab.serve().by_hand().kubeconfig(&kubeconfig).start();
    let client = proxy.client(&lab.plane.carol);
    client.get(CONFIG_MAPS).ok();

    lab.files.write("token", new.token.unwrap());
    assert_works_without(&old, &lab, &proxy);
}

#[test]
fn our_own_certificate_is_reloaded_when_it_rotates() {
    let lab = Lab::new().with_client_certificates();
    let issue = |name: &str| {
        let user = lab
            .plane
            .authority
            .user(&format!("{name}-{}", lab.namespace), "proxies", HOUR);
        lab.make_administrator(&user);
        let pair = user.pair.as_ref().unwrap();
        let files = json!({"client-certificate": lab.files.write("own.crt", &pair.certificate), "client-key": lab.files.write("own.key", &pair.key)});
        (user, files)
    };
    let (old, files) = issue("old");
    let mut kubeconfig = lab.server.kubeconfig(&old);
    kubeconfig["users"][0]["user"] = files;
    let proxy = lab.serve().by_hand().kubeconfig(&kubeconfig).start();
    proxy.client(&lab.plane.carol).get(CONFIG_MAPS).ok();

    issue("new");
    assert_works_without(&old, &lab, &proxy);
}

/// Revokes `old`, then impersonates a caller and looks up an object, which both need our rights.
fn assert_works_without(old: &User, lab: &Lab, proxy: &Proxy) {
    let grant = named(
        "rbac.authorization.k8s.io/v1",
        "ClusterRoleBinding",
        &old.name,
    );
    lab.direct.delete(&path(&grant)).ok();
    let revoked = lab.server.client(old);
    eventually("the old credential is useless", || {
        !revoked.get(CONFIG_MAPS).succeeded()
    });
    let client = proxy.client(&lab.plane.carol);
    eventually("callers are impersonated", || {
        client.get(CONFIG_MAPS).succeeded()
    });
    let rules = [
        deny_when("looked-up", "{kinds: [ConfigMap]}", "length(accounts.items) > `0`"),
        "  context: [{name: accounts, apiCall: {urlPath: '/api/v1/namespaces/{ns}/serviceaccounts'}}]".to_owned(),
    ];
    lab.direct
        .create(&with(
            lab.policy(&rules.concat()),
            json!({"kind": "Policy"}),
        ))
        .ok();
    let dry = format!("{CONFIG_MAPS}?dryRun=All");
    eventually("the lookup works", || {
        client
            .post(&dry, &config_map("c", "blue"))
            .to_string()
            .contains("rule looked-up failed")
    });
}
