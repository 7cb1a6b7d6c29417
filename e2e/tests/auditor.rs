//! An auditor's questions, with the `view` role, on an install with two replicas.

use std::process::Command;

use serde_json::{Value, json};

use crate::events::{NEEDS_TEAM, await_event, owned_by};
use crate::support::*;

const OLD_REPORTS: &str = "/apis/wgpolicyk8s.io/v1alpha2/namespaces/{ns}/policyreports";
const NEW_REPORTS: &str = "/apis/openreports.io/v1alpha1/namespaces/{ns}/reports";
const QUOTES_AND_MARKS: &str = "
- name: weak
  match: {any: [{resources: {kinds: [Secret], namespaces: ['{ns}']}}]}
  validate: {message: 'weak: {{ request.object.data.key }}', deny: {}}
- name: mark
  match: {any: [{resources: {kinds: [Service], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {marked: x}}}}
";

pub(crate) fn define_openreports(lab: &Lab) {
    for (kind, scope) in [("Report", "Namespaced"), ("ClusterReport", "Cluster")] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let spec = json!({"spec": {
            "group": "openreports.io", "scope": scope, "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        }});
        let name = format!("{plural}.openreports.io");
        let definition = named("apiextensions.k8s.io/v1", "CustomResourceDefinition", &name);
        lab.direct.create(&with(definition, spec)).ok();
    }
}

#[test]
fn an_auditor_learns_what_is_violated_and_who_was_denied() {
    // Its own plane, since the CRDs of openreports.io would move other tests' reports.
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane).with_client_certificates();
    let ns = lab.namespace.as_str();
    let store = |object: Value| lab.direct.create(&object).ok();
    // No controller runs here to aggregate the right to read reports into `view`.
    let rule = json!({"apiGroups": ["wgpolicyk8s.io", "openreports.io"], "resources": ["*"], "verbs": ["list"]});
    let role = named("rbac.authorization.k8s.io/v1", "ClusterRole", "reports");
    store(with(role, json!({"rules": [rule]})));
    let [auditor, tenant] = ["auditor", "tenant"].map(|name| lab.service_account(name));
    for (kind, user) in [("ClusterRoleBinding", &auditor), ("RoleBinding", &tenant)] {
        let subject = json!({"kind": "User", "name": user.name});
        for role in ["view", "reports"] {
            store(binding(kind, role, role, subject.clone()));
        }
    }
    let web = store(deployment("web"));
    let set = with(deployment("web-1"), json!({"kind": "ReplicaSet"}));
    let set = store(owned_by(set, &web));
    for name in ["web-1-a", "web-1-b", "web-1-c"] {
        store(owned_by(pod(name), &set));
    }
    let lone = store(labelled(pod("lone"), "app", "lone"));
    store(labelled(pod("good"), "team", "a"));
    let audited = json!({
        "metadata": {"name": "teams", "annotations": {"policies.kyverno.io/severity": "high"}},
        "spec": {"validationFailureAction": "Audit", "background": true},
    });
    store(with(
        lab.policy(&NEEDS_TEAM.replace("names: ['*'], ", "")),
        audited,
    ));
    let enforced = store(lab.policy(&format!("{NO_PINK}{QUOTES_AND_MARKS}")));
    let leader = lab.serve().start();
    let file = lab.files.path("denials.log");
    let follower = lab.serve().set("--audit-log-path", &file).start();

    let run = |user: &User, arguments: &str| {
        let kubeconfig = lab.server.kubeconfig(user).to_string();
        let mut command = Command::new(env!("CARGO_BIN_EXE_kubegate"));
        command.env_clear().args(arguments.split(' '));
        Output::of(command.env("KUBECONFIG", lab.files.write("user", kubeconfig)))
    };
    let items = |user: &User, arguments: &str| {
        let output = run(user, &format!("{arguments} -o json")).standard_output();
        let mut listed: Value = serde_json::from_str(&output).unwrap();
        serde_json::from_value::<Vec<Value>>(listed["items"].take()).unwrap()
    };

    // A Deployment and its three Pods are one violation, and the lone Pod is another.
    let marked = leader.client(&plane.tom).create(&service("s")).ok();
    let by_policy = format!("policy,pass,fail,warn,error,skip\n{ns},1,0,0,0,0\nteams,1,2,0,0,0\n");
    let is_summed_up = || run(&auditor, "report --by policy -o csv").text() == by_policy;
    eventually("the reports are summed up", is_summed_up);
    assert_eq!(
        run(&auditor, "report --by severity -A").ok(),
        "SEVERITY  PASS  FAIL  WARN  ERROR  SKIP\nhigh      1     2     0     0      0\n<none>    1     0     0     0      0\n"
    );
    let row = json!({"namespace": ns, "pass": 0, "fail": 1, "warn": 0, "error": 0, "skip": 0});
    assert_eq!(items(&tenant, "report --by namespace -l app=lone"), [row]);
    assert_mentions(&run(&tenant, "report").ok(), &["only the namespace"]);
    run(&tenant, "report -A").fails_with("forbidden");
    let gauge = format!(r#"kubegate_violations{{policy="teams",namespace="{ns}"}}"#);
    eventually("the gauge agrees", || leader.count(&gauge) == 2);
    assert_eq!(follower.count("kubegate_violations"), 0);

    // Denials on both replicas and both paths.
    assert!(items(&auditor, "denials").is_empty());
    let (tom, pink) = (follower.client(&plane.tom), |name| config_map(name, "pink"));
    let id = denial_id(tom.create(&pink("by-tom")).failed(403));
    let secret = json!({"data": {"key": "aHVudGVyMg=="}});
    let secret = tom.create(&with(named("v1", "Secret", "s"), secret));
    assert_mentions(secret.failed(403), &["aHVudGVyMg"]);
    (tom.post(&format!("{CONFIG_MAPS}?dryRun=All"), &pink("dry"))).failed(403);
    let carol = leader.client(&plane.carol);
    for _ in 0..2 {
        carol.create(&pink("by-carol")).failed(403);
    }
    assert!(!lab.direct.create(&pink("direct")).succeeded());
    let robot = lab.service_account("robot");
    lab.make_administrator(&robot);
    for (holder, name) in [(&robot, "by-token"), (&plane.admin, "by-certificate")] {
        let client = follower.client(holder).header("impersonate-user", "ann");
        let client = client.header("impersonate-group", "dev");
        client.create(&pink(name)).denied_by("no-pink");
    }

    let logged = |name: &str| {
        let find = || {
            let all = std::fs::read_to_string(&file).unwrap() + &leader.log();
            assert!(!all.contains("aHVudGVyMg"), "{all}");
            let events = all
                .lines()
                .filter_map(|it| serde_json::from_str::<Value>(it).ok());
            Vec::from_iter(events.filter(|event| event["objectRef"]["name"] == name))
        };
        eventually("the denial is in an audit log", || !find().is_empty());
        find()
    };
    let [event] = logged("by-tom").try_into().unwrap();
    let expected = json!({
        "apiVersion": "audit.k8s.io/v1", "kind": "Event", "level": "Metadata", "stage": "ResponseComplete",
        "verb": "create", "requestURI": lab.server.fill(CONFIG_MAPS), "sourceIPs": ["127.0.0.1"],
        "user": {"username": "tom"}, "impersonatedUser": null, "requestObject": null,
        "objectRef": {"resource": "configmaps", "namespace": ns, "apiVersion": "v1"},
        "responseStatus": {"code": 403}, "annotations": {"kubegate.io/denial-id": id},
    });
    assert_eq!(with(event.clone(), expected), event);
    assert_eq!(logged("by-carol")[0]["user"]["username"], "carol");
    assert_eq!(
        logged("direct")[0]["annotations"]["kubegate.io/path"],
        "webhook"
    );
    assert_mentions(&logged("dry")[0].to_string(), &["?dryRun=All"]);
    for (holder, name) in [(&robot, "by-token"), (&plane.admin, "by-certificate")] {
        let event = &logged(name)[0];
        assert_eq!(event["user"]["username"], holder.name);
        assert_eq!(event["impersonatedUser"]["username"], "ann");
    }

    // A tenant's copy of a real Event does not reach the auditor, and is marked for those with only Events.
    let real = await_event(&lab, &enforced, "by-tom");
    assert_mentions(&real.to_string(), &["(requested by tom)"]);
    let forged = real.to_string().replace("tom", "mallory");
    let place = json!({
        "metadata": {"namespace": ns, "uid": null, "resourceVersion": null},
        "involvedObject": {"namespace": ns},
    });
    let forged = with(serde_json::from_str(&forged).unwrap(), place);
    (lab.server.client(&plane.tom))
        .post("/api/v1/namespaces/{ns}/events", &forged)
        .ok();
    let summary =
        |denial: &Value| format!("{} {}", denial["name"], denial["count"]).replace('"', "");
    eventually("every replica's denials are listed", || {
        let mut listed = Vec::from_iter(items(&auditor, "denials --since 1h").iter().map(summary));
        listed.sort();
        let total = listed.iter().filter(|it| it.starts_with("by-carol"));
        // Repetitions are two entries if the clock has just passed a multiple of five minutes.
        let has_both = total.count() == 2 || listed.contains(&"by-carol 2".to_owned());
        listed.retain(|it| !it.starts_with("by-carol"));
        has_both
            && listed
                == [
                    "by-certificate 1",
                    "by-token 1",
                    "by-tom 1",
                    "direct 1",
                    "s 1",
                ]
    });
    let table = run(&auditor, "denials --since 7d").ok();
    let (rule, acted) = (format!("{ns}/no-pink"), format!("{} as ann", robot.name));
    assert_mentions(&table, &["tom", "ConfigMap/by-tom", &rule, &id, &acted]);
    assert!(
        !table.contains("warning") && !table.contains("mallory"),
        "{table}"
    );
    assert!(!run(&auditor, "denials -o csv").ok().contains("aHVudGVyMg"));
    assert!(items(&auditor, "denials -n elsewhere").is_empty());
    assert!(items(&auditor, "denials --since 1ms").is_empty());
    let told = run(&tenant, "denials").ok();
    assert_mentions(&told, &["mallory", "Event (unverified)", "can forge"]);

    // Reports move whole, with the mutation that no scan could find again.
    let report = |within: &str| {
        let uid = marked["metadata"]["uid"].as_str().unwrap();
        lab.direct.get(&format!("{within}/{uid}"))
    };
    let before = report(OLD_REPORTS).ok();
    define_openreports(&lab);
    eventually("no report is left behind", || {
        lab.direct.get(OLD_REPORTS).ok()["items"] == json!([])
    });
    let after = report(NEW_REPORTS).ok();
    for field in [
        "/results",
        "/scope",
        "/summary",
        "/metadata/ownerReferences",
    ] {
        assert_eq!(after.pointer(field), before.pointer(field));
    }
    eventually("the sums are the same", is_summed_up);
    let fixed = json!({"metadata": {"labels": {"team": "a"}}});
    tom.merge(&path(&lone), &fixed).ok();
    eventually("the gauge follows a fix", || leader.count(&gauge) == 1);
}
