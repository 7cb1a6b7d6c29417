//! `kubegate exec`, for people who administer one namespace and nothing else.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::support::*;

const EXEC: &str = "kubegate exec --policies policy.json --";
const SIGN: &str = "
- name: sign
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  mutate: {patchStrategicMerge: {metadata: {annotations: {by: '{{request.userInfo.username}}'}}}}
";

fn laptop(lab: &Lab, kubeconfig: &Value, rules: &str) -> Laptop {
    let laptop = Laptop::with(kubeconfig);
    laptop
        .home
        .write("policy.json", lab.policy(rules).to_string());
    laptop
}

fn create(name: &str, color: &str) -> String {
    format!("kubectl create configmap {name} --from-literal color={color}")
}

fn signer(lab: &Lab, name: &str) -> Value {
    lab.direct.get(&format!("{CONFIG_MAPS}/{name}")).ok()["metadata"]["annotations"]["by"].take()
}

/// Starts `line`, and waits for its first line of output.
fn started(laptop: &Laptop, line: &str) -> (Child, String) {
    let mut command = laptop.command(&format!("exec {line}"));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut first = String::new();
    BufReader::new(child.stdout.as_mut().unwrap())
        .read_line(&mut first)
        .unwrap();
    (child, first)
}

#[test]
fn kubectl_and_helm_are_judged_under_the_users_own_name_and_rights() {
    let lab = Lab::new().with_client_certificates();
    for user in lab.developers() {
        let laptop = laptop(
            &lab,
            &lab.server.kubeconfig(user),
            &[NO_PINK, SIGN].concat(),
        );
        let exec = |command: &str| laptop.run(&format!("{EXEC} {command}"));
        let name = user.name.as_str();
        exec(&create(name, "pink")).ends(1, &["pink is taken"]);
        assert_eq!(exec(&create(name, "blue")).ends(0, &["created"]).err, "");
        assert_eq!(signer(&lab, name), name);
        exec(&format!(
            r#"kubectl patch configmap {name} -p '{{"data":{{"color":"pink"}}}}'"#
        ))
        .ends(1, &["pink is taken"]);
        exec("kubectl get nodes").ends(1, &[&format!("User \"{name}\" cannot list")]);
        exec("kubectl get --raw /api/v1/nodes --as admin").ends(1, &["cannot impersonate"]);

        laptop.home.write(
            "chart/Chart.yaml",
            "{apiVersion: v2, name: chart, version: 1.0.0}",
        );
        laptop.home.write(
            "chart/templates/map.yaml",
            config_map("{{ .Release.Name }}", "{{ .Values.color }}").to_string(),
        );
        exec(&format!(
            "helm install {name}-pink ./chart --set color=pink"
        ))
        .ends(1, &["pink is taken"]);
        exec(&format!(
            "helm install {name}-blue ./chart --set color=blue"
        ))
        .ends(0, &["deployed"]);
        assert_eq!(signer(&lab, &format!("{name}-blue")), name);
        assert!(!lab.direct.exists(&format!("{CONFIG_MAPS}/{name}-pink")));

        assert_eq!(laptop.names_in(".kube"), ["config"]);
        assert!(laptop.names_in("tmp").is_empty());
    }
    assert_eq!(
        lab.direct.get("/api/v1/namespaces/{ns}/events").ok()["items"],
        json!([])
    );
}

#[test]
fn a_credential_plugin_runs_once_and_again_when_its_credential_expires() {
    let lab = Lab::new().with_client_certificates();
    let pair = lab.plane.carol.pair.as_ref().unwrap();
    let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "./login", "args": ["status.json"],
        "env": [{"name": "LOG", "value": "runs"}], "interactiveMode": "IfAvailable"});
    let mut kubeconfig = lab.server.kubeconfig(&lab.plane.tom);
    kubeconfig["users"][0]["user"] = json!({"exec": plugin});
    let laptop = laptop(&lab, &kubeconfig, SIGN);
    laptop.home.write(
        ".kube/login",
        "#!/bin/sh\necho run >> \"$LOG\"; cat - \"$1\"",
    );
    laptop.set_mode(".kube/login", 0o700);
    let issue = |file: &str, status: Value| {
        laptop.home.write(
            file,
            json!({"kind": "ExecCredential", "status": status}).to_string(),
        )
    };
    for (name, status) in [
        ("tom", json!({"token": lab.plane.tom.token})),
        (
            "carol",
            json!({"clientCertificateData": pair.certificate, "clientKeyData": pair.key}),
        ),
    ] {
        issue("status.json", status);
        laptop
            .run(&format!(
                "echo '{}' | {EXEC} kubectl create -f -",
                config_map(name, "blue")
            ))
            .ends(0, &[]);
        assert_eq!(signer(&lab, name), name);
    }
    assert_eq!(laptop.read("runs"), "run\nrun\n");

    issue(
        "status.json",
        json!({"token": lab.plane.guest.token, "expirationTimestamp": "2000-01-01T00:00:00Z"}),
    );
    issue("next.json", json!({"token": lab.plane.tom.token}));
    let retried = format!(
        "for _ in $(seq 60); do {} && exit; sleep 1; done; false",
        create("renewed", "blue")
    );
    laptop
        .run(&format!(
            "{EXEC} sh -c 'mv next.json status.json; {retried}'"
        ))
        .ends(0, &[]);

    laptop.home.write("status.json", "hush");
    let run = laptop
        .run(&format!("{EXEC} true"))
        .ends(125, &["login printed no ExecCredential"]);
    assert!(!run.err.contains("hush"));
}

#[test]
fn a_kubeconfig_that_impersonates_gains_no_right() {
    let lab = Lab::new();
    let mut kubeconfig = lab.server.kubeconfig(&lab.plane.admin);
    json_patch::merge(
        &mut kubeconfig["users"][0]["user"],
        &json!({"as": "ada", "as-groups": ["dev"]}),
    );
    let laptop = laptop(&lab, &kubeconfig, SIGN);
    laptop
        .run(&format!("{EXEC} kubectl get nodes"))
        .ends(1, &["User \"ada\" cannot list"]);
    laptop
        .run(&format!("{EXEC} {}", create("c", "blue")))
        .ends(0, &[]);
    assert_eq!(signer(&lab, "c"), "ada");
}

#[test]
fn only_the_command_can_use_the_proxy() {
    let lab = Lab::new();
    let laptop = laptop(&lab, &lab.server.kubeconfig(&lab.plane.tom), NO_PINK);
    let (mut child, file) = started(&laptop, &format!("{EXEC} sh -c 'echo $KUBECONFIG; read _'"));
    let file = file.trim();
    laptop
        .run(&format!("ls -ld {file} $(dirname {file})"))
        .ends(0, &["-rw-------", "drwx------"]);
    let given = std::fs::read_to_string(file).unwrap();
    assert!(!given.contains("token-of-tom"));
    let given: Value = serde_json::from_str(&given).unwrap();
    let server = given["clusters"][0]["cluster"]["server"].as_str().unwrap();
    assert!(server.starts_with("https://127.0.0.1:"), "{server}");
    let code = |header: &str| {
        let url = format!("{server}/api/v1/namespaces/{}/configmaps", lab.namespace);
        laptop
            .run(&format!(
                "curl -sk -o reply -w '%{{http_code}}' -H '{header}' {url}"
            ))
            .out
    };
    let secret = given["users"][0]["user"]["token"].as_str().unwrap();
    assert_eq!(code(&format!("Authorization: Bearer {secret}")), "200");
    for header in [
        "Accept: */*",
        "Authorization: Bearer token-of-tom",
        &format!("Authorization: Bearer {secret}0"),
        "Impersonate-User: tom",
    ] {
        assert_eq!(code(header), "401", "{header}");
    }
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(child.wait().unwrap().success());
    assert!(laptop.names_in("tmp").is_empty());
}

#[test]
fn exit_codes_and_signals_pass_through() {
    let lab = Lab::new();
    let laptop = laptop(&lab, &lab.server.kubeconfig(&lab.plane.tom), NO_PINK);
    laptop.run(&format!("{EXEC} sh -c 'exit 42'")).ends(42, &[]);
    laptop
        .run(&format!("{EXEC} true"))
        .ends(0, &["nothing was judged"]);
    laptop
        .run(&format!("{EXEC} no-such-program"))
        .ends(127, &["no-such-program"]);
    laptop
        .run(&format!("{EXEC} ./policy.json"))
        .ends(126, &["policy.json"]);
    let signalled = |signal: &str, script: &str| {
        let (mut child, _) = started(&laptop, &format!("{EXEC} sh -c '{script}'"));
        laptop
            .run(&format!("kill -{signal} {}", child.id()))
            .ends(0, &[]);
        child.wait().unwrap()
    };
    let trapping = "trap \"exit 7\" TERM USR1; echo; for _ in $(seq 600); do sleep 0.1; done";
    for signal in ["TERM", "USR1"] {
        assert_eq!(signalled(signal, trapping).code(), Some(7));
    }
    assert_eq!(signalled("TERM", "echo; exec sleep 60").signal(), Some(15));
    // A signal that the caller ignores, as nohup does, stays ignored.
    let ignoring = format!("trap '' HUP; {EXEC} sh -c 'kill -HUP $PPID $$; exit 3'");
    if cfg!(target_os = "linux") {
        laptop.run(&ignoring).ends(3, &[]);
    }
    assert!(laptop.names_in("tmp").is_empty());
}

#[test]
fn the_command_does_not_run_unless_it_can_be_judged() {
    let lab = Lab::new();
    let laptop = laptop(&lab, &lab.server.kubeconfig(&lab.plane.tom), NO_PINK);
    laptop
        .home
        .write("none/map.json", config_map("c", "blue").to_string());
    laptop.home.write(
        "broken.json",
        lab.policy("[{name: r, validate: {patern: {}}}]")
            .to_string(),
    );
    laptop.home.write(
        "stranger",
        lab.server
            .kubeconfig(&User::with_token("x", "wrong"))
            .to_string(),
    );
    for (start, cause) in [
        ("kubegate exec --policies none", "no policy was found"),
        ("kubegate exec --policies broken.json", "patern"),
        (
            "kubegate exec --policies policy.json --context typo",
            "no context named",
        ),
        (
            "kubegate exec --policies policy.json --kubeconfig stranger",
            "does not accept its credentials",
        ),
        (
            "HELM_KUBETOKEN=t kubegate exec --policies policy.json",
            "around the proxy",
        ),
        ("kubegate exec", "--policies"),
    ] {
        laptop
            .run(&format!("{start} -- touch ran"))
            .ends(125, &[cause]);
    }
    assert!(!laptop.names_in("").contains(&"ran".to_owned()));
}

#[test]
fn a_policy_cannot_write_with_the_users_credentials() {
    let lab = Lab::new();
    let rule = "
- name: posts
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  context:
  - name: made
    apiCall:
      urlPath: /api/v1/namespaces/{ns}/serviceaccounts
      method: POST
      data: [{key: metadata, value: {name: made}}]
  validate: {deny: {conditions: {all: [{key: '{{ made.kind }}', operator: Equals, value: x}]}}}
";
    let laptop = laptop(&lab, &lab.server.kubeconfig(&lab.plane.tom), rule);
    laptop
        .run(&format!("{EXEC} {}", create("c", "blue")))
        .ends(1, &["may POST only a review"]);
    assert!(
        !lab.direct
            .exists("/api/v1/namespaces/{ns}/serviceaccounts/made")
    );
}

#[test]
fn with_no_cluster_rights_a_custom_resource_is_previewed_and_an_aggregated_one_is_not() {
    // With no CRD of ours, and an API that would break discovery for others when it goes.
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane);
    let widget = lab.define_widgets(
        &json!({"type": "object", "properties": {"color": {"type": "string", "default": "pink"}}}),
    );
    let schema = format!(
        "/openapi/v3/apis/{}",
        widget["apiVersion"].as_str().unwrap()
    );
    eventually("the schema is published", || {
        lab.direct.get(&schema).succeeded()
    });
    let api = lab.serve_gadgets();
    let rules = deny_when(
        "no-pink",
        "{kinds: [Widget, Gadget]}",
        "(request.object.color || request.object.spec.color || '') == 'pink'",
    );
    let laptop = laptop(&lab, &lab.server.kubeconfig(&plane.tom), &rules);
    let create = |object: Value| {
        laptop.run(&format!(
            "echo '{object}' | {EXEC} kubectl create --validate=false -f -"
        ))
    };
    create(with(widget.clone(), json!({"spec": {}}))).ends(1, &["no-pink"]);
    create(with(widget, json!({"spec": {"color": "blue"}}))).ends(0, &[]);
    create(gadget("pink")).ends(1, &["no-pink"]);
    create(gadget("blue")).ends(0, &[]);
    let writes = || -> Vec<String> {
        api.requests()
            .into_iter()
            .filter(|request| !request.starts_with("GET"))
            .collect()
    };
    assert!(
        writes().len() == 1 && !writes()[0].contains("dryRun"),
        "{:?}",
        writes()
    );

    // Nor does `compare` try one, with or without the right to read its registration.
    laptop
        .home
        .write("admin", lab.server.kubeconfig(&plane.admin).to_string());
    for flags in ["", "--kubeconfig admin"] {
        let line = format!(
            "echo '{}' | kubegate compare --policies policy.json -f - {flags}",
            gadget("blue")
        );
        laptop
            .run(&line)
            .ends(2, &["may ignore a dry run", "no object could be compared"]);
    }
    assert_eq!(writes().len(), 1);
}
