//! `kubegate kubeconfig`.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::*;

/// As a person keeps it.
const BY_HAND: &str = "# Do not share this file.
apiVersion: v1
kind: Config
current-context: prod
x-team: {unknown: [to, kubectl]}

clusters:
  - name: prod
    cluster:
      server: https://127.0.0.1:{server}  # the real one
      certificate-authority: ca.crt
      extensions:
        - {name: client.authentication.k8s.io/exec, extension: {audience: shop}}

contexts:
  - name: prod
    context: {cluster: prod, user: tom, namespace: {ns}}

# Who I am.
users:
  - name: tom
    user:
      exec: {apiVersion: client.authentication.k8s.io/v1, command: ./login, interactiveMode: Never, provideClusterInfo: true}
";
const LOGIN: &str = r#"#!/bin/sh
case $KUBERNETES_EXEC_INFO in *'"audience":"shop"'*) ;; *) exit 1 ;; esac
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "token-of-tom"}}'
"#;

#[test]
fn the_new_context_goes_through_the_proxy_with_the_users_own_plugin() {
    let lab = Lab::new().proxy_only();
    let proxy = lab.enforce(NO_PINK);
    let authority = lab.plane.authority.pem();
    let published = with(
        named("v1", "ConfigMap", "kubegate-ca"),
        json!({"data": {"ca.crt": authority}}),
    );
    lab.direct.create(&published).ok();
    let laptop = Laptop::with(&json!({}));
    let before = BY_HAND
        .replace("{server}", &lab.server.port.to_string())
        .replace("{ns}", &lab.namespace);
    laptop.home.write("dotfiles/config", &before);
    laptop.home.write(".kube/ca.crt", &authority);
    laptop.home.write(".kube/login", LOGIN);
    laptop.set_mode(".kube/login", 0o700);
    laptop.set_mode("dotfiles/config", 0o640);
    laptop
        .run("ln -sf ../dotfiles/config .kube/config")
        .ends(0, &[]);

    let kubeconfig = |flags: &str| {
        laptop.run(&format!(
            "kubegate kubeconfig --namespace {} {flags}",
            lab.namespace
        ))
    };
    assert_eq!(kubeconfig("--print-ca").ends(0, &[]).out, authority);
    let add = format!("--server 127.0.0.1:{}", proxy.port);
    let added = kubeconfig(&add).ends(0, &["wrote", "use-context prod-kubegate"]);
    assert_eq!(added.err, "");
    let pink = "create configmap c --from-literal color=pink";
    laptop
        .run(&format!("kubectl --context prod-kubegate {pink}"))
        .ends(1, &["pink is taken"]);
    laptop
        .run(&format!("kubectl {pink} --dry-run=server"))
        .ends(0, &[]);

    let after = laptop.read("dotfiles/config");
    let mut kept = after.lines();
    assert!(
        before.lines().all(|line| kept.any(|kept| kept == line)),
        "{after}"
    );
    assert!(std::fs::read_link(laptop.home.path(".kube/config")).is_ok());
    let mode = std::fs::metadata(laptop.home.path("dotfiles/config"))
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o640);
    assert_eq!(laptop.names_in("dotfiles"), ["config"]);

    assert!(!kubeconfig(&add).ends(0, &[]).out.contains("wrote"));
    kubeconfig(&format!("{add} --use")).ends(0, &["wrote"]);
    // The current context is now ours, and is not taken for the way to the server.
    assert!(!kubeconfig(&add).ends(0, &[]).out.contains("wrote"));
    assert_eq!(
        laptop.read("dotfiles/config"),
        after.replace("current-context: prod", "current-context: prod-kubegate")
    );
    laptop
        .run(&format!("kubectl {pink}"))
        .ends(1, &["pink is taken"]);

    // Our entries are still ours once kubectl has rewritten the file.
    laptop
        .run("kubectl config set-context --current --namespace elsewhere")
        .ends(0, &[]);
    kubeconfig(&format!("{add} --tls-server-name other.example"))
        .ends(0, &["wrote", "cannot be reached yet"]);
    let rewritten = yaml(&laptop.read("dotfiles/config"));
    assert_eq!(rewritten["contexts"].as_array().unwrap().len(), 2);
    assert_eq!(
        rewritten["contexts"][1]["context"]["namespace"],
        "elsewhere"
    );
    assert_eq!(
        rewritten["clusters"][1]["cluster"]["tls-server-name"],
        "other.example"
    );

    laptop
        .run("kubegate kubeconfig --print-ca --namespace absent")
        .ends(2, &["absent/kubegate-ca", "--ca-file"]);
}

/// With a kubeconfig, and a line that adds a stub's address to it.
fn without_a_cluster() -> (Laptop, Stub, String) {
    let authority = Authority::new();
    let proxy = Stub::https(&authority, |_| Answer::Json(401, json!({})));
    let laptop = Laptop::with(&json!({
        "clusters": [{"name": "c", "cluster": {"server": proxy.url()}}],
        "contexts": [{"name": "a", "context": {"cluster": "c", "user": "u"}}],
        "users": [{"name": "u", "user": {"token": "hush"}}],
        "current-context": "a",
        "novel": [1.5, null, "no"],
    }));
    laptop.home.write("ca.crt", authority.pem());
    let add = format!(
        "kubegate kubeconfig --ca-file ca.crt --server {}",
        proxy.url()
    );
    (laptop, proxy, add)
}

#[test]
fn with_several_files_each_entry_goes_where_kubectl_will_find_it() {
    let (laptop, proxy, add) = without_a_cluster();
    laptop.home.write("first", "current-context: a\r\n");
    laptop.home.write("empty", "");
    let list = "KUBECONFIG=absent:empty:first::.kube/config";
    laptop
        .run(&format!("{list} {add} --name gate --use"))
        .ends(0, &[]);
    assert_eq!(laptop.read("first"), "current-context: gate\r\n");
    assert_eq!(laptop.read("empty"), "");
    let stored: serde_json::Value = serde_json::from_str(&laptop.read(".kube/config")).unwrap();
    assert_eq!(stored["novel"], json!([1.5, null, "no"]));
    let view = format!("{list} kubectl config view --minify --raw");
    laptop.run(&view).ends(0, &["name: gate", "token: hush"]);
    let probes = proxy.requests();
    assert!(
        probes.len() == 1 && !probes[0].contains("hush"),
        "{probes:?}"
    );

    let printed = laptop
        .run(&format!("{add} --print"))
        .ends(0, &["name: a-kubegate"])
        .out;
    assert!(!printed.contains("hush") && !laptop.read(".kube/config").contains("a-kubegate"));
    laptop.home.write("printed", printed);
    let view =
        "KUBECONFIG=printed:.kube/config kubectl --context a-kubegate config view --minify --raw";
    laptop.run(view).ends(0, &["token: hush"]);
}

#[test]
fn a_file_in_flow_style_keeps_its_content() {
    let (laptop, _proxy, add) = without_a_cluster();
    let before = yaml(&laptop.read(".kube/config"));
    let fields = before.as_object().unwrap().iter();
    let flow: String = fields
        .map(|(key, value)| format!("{key}: {value}\n"))
        .collect();
    laptop.home.write(".kube/config", flow);
    laptop.run(&add).ends(0, &["wrote"]);
    let mut after = yaml(&laptop.read(".kube/config"));
    for list in ["clusters", "contexts"] {
        assert_eq!(
            after[list].as_array_mut().unwrap().pop().unwrap()["name"],
            "a-kubegate"
        );
    }
    assert_eq!(after, before);
}

#[test]
fn a_file_that_cannot_be_edited_safely_is_left_alone() {
    let (laptop, _proxy, add) = without_a_cluster();
    let good = laptop.read(".kube/config");
    let refused = |flags: &str, cause: &str| {
        let before = (laptop.read(".kube/config"), laptop.names_in(".kube"));
        let run = laptop.run(&format!("{add} {flags}")).ends(2, &[cause]);
        assert!(!run.err.contains("hush"), "{}", run.err);
        assert_eq!(
            (laptop.read(".kube/config"), laptop.names_in(".kube")),
            before
        );
    };
    refused("--name a", "kubegate did not add it");
    refused("--name c", "kubegate did not add it");
    refused("--context typo", "no context named \"typo\"");
    laptop.set_mode(".kube/config", 0o400);
    refused("", "not a writable file");
    for (content, cause) in [
        ("users:\n- {token: hush\ncontexts: [", ".kube/config:"),
        ("kind: Pod", "not a kubeconfig"),
        (&format!("{good}\n{good}"), "more than one document"),
    ] {
        laptop.home.write(".kube/config", content);
        refused("", cause);
    }
    laptop.home.write(".kube/config", good);
    laptop.home.write(".kube/config.lock", "");
    refused("", "config.lock");
}
