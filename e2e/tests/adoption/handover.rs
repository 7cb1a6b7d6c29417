//! Taking Kyverno's chart away, with the commands of `docs/migration.md`.

use serde_json::Value;

use super::*;

const INSTALL: &str = "helm install kyverno ./stand-in --namespace kyverno --create-namespace";
const UPGRADE: &str = "helm upgrade kyverno ./stand-in --namespace kyverno --reuse-values";
const UNINSTALL: &str = "helm uninstall kyverno --namespace kyverno";
const KEEP: &str = r"--set 'crds.annotations.helm\.sh/resource-policy=keep'";
const ANNOTATE: &str =
    "kubectl annotate customresourcedefinitions --all helm.sh/resource-policy=keep";
const DEFINITION: &str =
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusterpolicies.kyverno.io";

fn store(lab: &Lab) -> Value {
    let pink = policy(lab, "pink", NO_PINK);
    eventually("it is stored", || lab.direct.create(&pink).succeeded());
    lab.direct.get(&path(&pink)).ok()
}

fn is_same(lab: &Lab, stored: &Value) -> bool {
    lab.direct.get(&path(stored)).body["metadata"]["uid"] == stored["metadata"]["uid"]
}

#[test]
fn the_documented_handover_keeps_the_definitions_and_every_policy() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).proxy_only();
    let laptop = laptop(&lab);
    let run = |line: &str| laptop.run(line).ends(0, &[]).out;
    run(INSTALL);
    register_kyverno(&lab, "Validating", "kyverno");
    let pink = store(&lab);
    let theirs = lab.direct.get(DEFINITION).ok();
    run("helm install kubegate manifests/chart --namespace kubegate");
    assert_eq!(lab.direct.get(DEFINITION).ok()["spec"], theirs["spec"]);
    let proxy = lab.serve().start();
    assert_mentions(&run("kubegate doctor"), &["live beside kubegate"]);

    run(&format!("{UPGRADE} {KEEP}"));
    let kept =
        run("helm get manifest kyverno --namespace kyverno | grep -c 'resource-policy: keep'");
    assert_eq!(kept.trim(), "19");
    assert_mentions(&run(UNINSTALL), &["kept", "clusterpolicies.kyverno.io"]);
    let advice = run("kubegate doctor");
    assert_mentions(&advice, &["can still block writes"]);
    run(advice
        .split('`')
        .find(|part| part.starts_with("kubectl delete"))
        .unwrap());
    assert!(!run("kubegate doctor").contains("can still block writes"));

    assert!(is_same(&lab, &pink));
    let client = proxy.client(&plane.tom);
    dry_run(&client, &config_map("c", "pink")).denied_by("no-pink");
    await_metric(&proxy, "policy_crds_lost 0");
    await_metric(&proxy, "policies_lost 0");
    assert!(!proxy.log().contains("PolicyCRDsDeleted"));

    // An upgrade that drops the CRDs from the release reads the live objects' annotation.
    run(INSTALL);
    run(ANNOTATE);
    run(&format!("{UPGRADE} --set crds.install=false"));
    run(UNINSTALL);
    run("kubectl apply --server-side --force-conflicts -f manifests/crds");
    assert!(is_same(&lab, &pink));
}

#[test]
fn losing_the_definitions_or_the_last_policy_raises_an_alarm() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).proxy_only();
    let laptop = laptop(&lab);
    let run = |line: &str| laptop.run(line).ends(0, &[]).out;
    let proxy = lab.serve().start();
    run(INSTALL);
    let client = proxy.client(&plane.tom);
    let enforce = || {
        let pink = store(&lab);
        eventually("it is enforced", || {
            dry_run(&client, &config_map("c", "pink")).code == 403
        });
        pink
    };
    enforce();
    // What was never there is not missed.
    assert_eq!(alarms(&lab, "kubegate", "NoPoliciesLeft"), [""; 0]);
    assert_eq!(alarms(&lab, "kubegate", "PolicyCRDsDeleted"), [""; 0]);

    // An uninstall reads only the release's stored manifest, so this annotation keeps nothing.
    run(ANNOTATE);
    run(UNINSTALL);
    await_alarm(
        &lab,
        "kubegate",
        "PolicyCRDsDeleted",
        "clusterpolicies.kyverno.io",
    );
    await_alarm(&lab, "kubegate", "NoPoliciesLeft", "now has none");
    proxy.logged(&["WARN", "CRDs were deleted", "clusterpolicies.kyverno.io"]);
    proxy.logged(&["WARN", "now has none"]);
    await_metric(&proxy, "policy_crds_lost 16");
    await_metric(&proxy, "policies_lost 1");

    run("kubectl apply --server-side -f manifests/crds");
    let pink = enforce();
    await_metric(&proxy, "policy_crds_lost 0");
    await_metric(&proxy, "policies_lost 0");

    // A loss while no replica runs is noticed at the next start.
    eventually("the policy is on record", || {
        let record = (lab.direct).get("/api/v1/namespaces/kubegate/configmaps/kubegate-rules");
        record.to_string().contains("no-pink")
    });
    drop(proxy);
    lab.direct.delete(&path(&pink)).ok();
    await_metric(&lab.serve().start(), "policies_lost 1");
}
