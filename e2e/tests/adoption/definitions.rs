//! Installing and uninstalling, with no extra flag, where the CRDs are Kyverno's and where they are missing.

use super::*;
use crate::install::deployment_command;

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const HELM_INSTALL: &str =
    "helm install kubegate manifests/chart --namespace kubegate --create-namespace";
const HELM_UNINSTALL: &str = "helm uninstall kubegate --namespace kubegate";
const KYVERNO: &str = "helm install kyverno ./stand-in --namespace kyverno --create-namespace";

fn definitions(lab: &Lab) -> Vec<Value> {
    let mut all = lab.direct.get(DEFINITIONS).ok();
    serde_json::from_value(all["items"].take()).unwrap()
}

fn store(lab: &Lab, policy: &Value) -> String {
    eventually("it is stored", || lab.direct.create(policy).succeeded());
    path(policy)
}

#[test]
fn beside_kyverno_no_install_or_uninstall_touches_a_definition_or_a_policy() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane);
    let laptop = laptop(&lab);
    let run = |line: &str| drop(laptop.run(line).ends(0, &[]));
    run(KYVERNO);
    // `kubectl wait` fails on a definition that has no conditions yet.
    eventually("every definition is established", || {
        let all = lab
            .direct
            .get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
            .ok();
        let mut each = all["items"].as_array().unwrap().iter();
        each.all(|it| it["status"].to_string().contains("InitialNamesAccepted"))
    });
    let pink = store(&lab, &policy(&lab, "pink", NO_PINK));
    let theirs = definitions(&lab);
    let after = |line: &str| {
        run(line);
        assert!(definitions(&lab) == theirs, "{line}");
        assert!(lab.direct.exists(&pink), "{line}");
    };
    after(HELM_INSTALL);
    drop(deployment_command(&lab, "kubegate").start());
    after("kubegate unregister");
    after("helm upgrade kubegate manifests/chart --namespace kubegate");
    after(HELM_UNINSTALL);
    let template = "helm template kubegate manifests/chart --namespace kubegate --include-crds";
    after(&format!("{template} | kubectl apply --filename -"));
    after(&format!("{template} | kubectl delete --filename -"));
    after("kubectl apply -k manifests");
    // No controller runs here to finish the namespace's deletion.
    after("kubectl delete -k manifests --wait=false");
}

#[test]
fn helm_creates_the_missing_definitions_and_never_touches_them_again() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane);
    let laptop = laptop(&lab);
    let run = |line: &str| drop(laptop.run(line).ends(0, &[]));
    run(&format!("{HELM_INSTALL} --set crds.install=false"));
    assert!(definitions(&lab).is_empty());
    run(HELM_UNINSTALL);
    run(HELM_INSTALL);
    assert_eq!(definitions(&lab).len(), 19);
    let pink = store(&lab, &policy(&lab, "pink", NO_PINK));
    run(&format!("{KYVERNO} --take-ownership --force-conflicts"));
    let theirs = definitions(&lab);
    run("helm upgrade kubegate manifests/chart --namespace kubegate");
    run("helm rollback kubegate 1 --namespace kubegate");
    run(HELM_UNINSTALL);
    assert!(definitions(&lab) == theirs && lab.direct.exists(&pink));
}

#[test]
fn under_kustomize_a_start_creates_the_missing_definitions_and_a_delete_keeps_every_policy() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane);
    let laptop = laptop(&lab);
    let run = |line: &str| drop(laptop.run(line).ends(0, &[]));
    let start = |flags: &[&str]| {
        let serve = deployment_command(&lab, "kubegate");
        flags
            .iter()
            .fold(serve, |serve, flag| serve.flag(flag))
            .start()
    };
    run("kubectl apply -k manifests");
    let proxy = start(&[]);
    assert_eq!(definitions(&lab).len(), 19);
    let (client, pink) = (
        proxy.trusting(&lab.published_authority("kubegate", "")),
        policy(&lab, "pink", NO_PINK),
    );
    client.client(&plane.admin).create(&pink).ok();
    dry_run(&client.client(&plane.tom), &config_map("c", "pink")).denied_by("no-pink");
    for verb in ["update", "patch", "delete"] {
        let question = format!(
            "kubectl auth can-i {verb} crds/policies.kyverno.io --as {}",
            proxy.account()
        );
        laptop.run(&question).ends(1, &["no"]);
    }

    // A definition that went while no replica ran comes back, but not in silence.
    eventually("the policy is on record", || {
        let record = (lab.direct).get("/api/v1/namespaces/kubegate/configmaps/kubegate-rules");
        record.to_string().contains("no-pink")
    });
    drop(proxy);
    run("kubectl delete customresourcedefinition policyexceptions.kyverno.io");
    drop(start(&["--observe"]));
    assert_eq!(definitions(&lab).len(), 18);
    drop(start(&[]));
    assert_eq!(definitions(&lab).len(), 19);
    await_alarm(
        &lab,
        "kubegate",
        "PolicyCRDsCreated",
        "policyexceptions.kyverno.io",
    );

    run("kubegate unregister");
    let home = "/api/v1/namespaces/kubegate";
    let is_kept = || {
        let options = json!({"dryRun": ["All"]}).to_string();
        !(lab.direct.send("DELETE", home, "application/json", options)).succeeded()
    };
    let mut last = None::<String>;
    for (version, kind, plural) in [
        (
            "policies.kyverno.io/v1",
            "NamespacedMutatingPolicy",
            "namespacedmutatingpolicies",
        ),
        (
            "policies.kyverno.io/v1",
            "NamespacedValidatingPolicy",
            "namespacedvalidatingpolicies",
        ),
        (
            "policies.kyverno.io/v1",
            "PolicyException",
            "policyexceptions",
        ),
        (
            "policies.kyverno.io/v1",
            "NamespacedDeletingPolicy",
            "namespaceddeletingpolicies",
        ),
        ("kyverno.io/v2", "CleanupPolicy", "cleanuppolicies"),
        ("kyverno.io/v2", "PolicyException", "policyexceptions"),
        ("kyverno.io/v1", "Policy", "policies"),
    ] {
        if let Some(last) = last.take() {
            lab.direct.delete(&last).ok();
        }
        eventually("an empty namespace may go", || !is_kept());
        let within = format!("/apis/{version}/namespaces/kubegate/{plural}");
        let object = with(named(version, kind, "mine"), json!({"spec": {}}));
        lab.direct.post(&within, &object).ok();
        eventually(&format!("a {kind} keeps the namespace"), is_kept);
        last = Some(format!("{within}/mine"));
    }
    laptop
        .run("kubectl delete -k manifests")
        .ends(1, &["holds the Policy mine"]);
    assert_eq!(lab.direct.get(home).ok()["status"]["phase"], "Active");
    assert!(
        !lab.direct
            .exists("/apis/apps/v1/namespaces/kubegate/deployments/kubegate")
    );
    assert!(lab.direct.exists(&last.unwrap()) && lab.direct.exists(&path(&pink)));
}
