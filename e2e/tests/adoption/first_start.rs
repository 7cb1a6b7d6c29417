//! The default install must not start denying because of a rule that it cannot run.

use serde_json::json;

use super::*;
use crate::install::{REGISTRATIONS, deployment_command, registered};

const HOME: &str = "kubegate";
const RECORD: &str = "/api/v1/namespaces/kubegate/configmaps/kubegate-rules";

/// Starts the installed Deployment's command, and asserts that it holds back.
fn held(lab: &Lab) -> Proxy {
    let proxy = deployment_command(lab, HOME).start_unready();
    proxy.logged(&["ERROR", "signed/signed cannot run", "CREATE, UPDATE of Pod"]);
    await_metric(&proxy, "first_start_held 1");
    assert_eq!(proxy.admin("/readyz"), Some(503));
    dry_run(&lab.direct, &pod("p")).ok();
    proxy
}

fn await_denial(lab: &Lab, object: &serde_json::Value) {
    eventually("a direct write is denied", || {
        dry_run(&lab.direct, object).code == 403
    });
}

fn stop(mut proxy: Proxy) {
    proxy.terminate();
    proxy.exit_status();
}

#[test]
fn a_first_start_holds_back_and_a_later_one_never_does() {
    let mut plane = plane();
    plane.start_controllers(&["clusterrole-aggregation"]);
    let lab = Lab::on(&plane).proxy_only();
    let laptop = laptop(&lab);
    let run = |line: &str| laptop.run(line).ends(0, &[]);
    let helm =
        "helm upgrade --install kubegate manifests/chart --namespace kubegate --reset-values";
    let uninstall = |line| {
        run(line);
        run("kubegate unregister");
        eventually("nothing is enforced", || {
            dry_run(&lab.direct, &pod("p")).succeeded()
        });
    };
    let signed = policy(&lab, "signed", SIGNED);
    lab.direct.create(&signed).ok();
    let pink = labelled(policy(&lab, "pink", NO_PINK), "engine", "kubegate");
    lab.direct.create(&pink).ok();

    run("kubectl apply -k manifests/kubegate");
    let proxy = held(&lab);
    await_alarm(&lab, HOME, "FirstStartHeld", "signed/signed");
    let named = [
        "first start",
        "signed/signed cannot run",
        "--accept-unrunnable",
    ];
    let doctor = laptop.run("kubegate doctor").ends(1, &named);
    assert!(!doctor.out.contains("canary"), "{}", doctor.out);
    assert!(REGISTRATIONS.iter().all(|it| registered(&lab, it) == 0));
    assert!(lab.direct.get(&path(&signed)).ok()["status"].is_null());
    // A restart of what never enforced is still a first start, and a mended policy ends the wait.
    stop(proxy);
    let proxy = held(&lab);
    let on_error = |policy| json!({"spec": {"failurePolicy": policy}});
    lab.direct.merge(&path(&signed), &on_error("Ignore")).ok();
    await_denial(&lab, &config_map("c", "pink"));
    await_metric(&proxy, "first_start_held 0");
    eventually("its start is on record", || lab.direct.exists(RECORD));
    stop(proxy);

    // With every replica down and the registration gone, as after a recovery.
    run("kubegate unregister");
    eventually("the policy is strict again", || {
        lab.direct
            .merge(&path(&signed), &on_error("Fail"))
            .succeeded()
    });
    let proxy = deployment_command(&lab, HOME).start();
    await_denial(&lab, &pod("p"));
    await_alarm(&lab, HOME, "RulesCannotRun", "signed/signed");
    stop(proxy);
    lab.direct.delete(RECORD).ok();
    let proxy = deployment_command(&lab, HOME).start();
    eventually("its start is on record", || lab.direct.exists(RECORD));
    stop(proxy);

    // The record of an earlier installation does not count.
    uninstall("kubectl delete -k manifests/kubegate");
    run(helm);
    stop(held(&lab));
    // An observer starts, and its time does not count as enforcing.
    run(&format!("{helm} --set observe=true"));
    let proxy = deployment_command(&lab, HOME).start();
    eventually("its start is on record", || {
        let record = lab.direct.get(RECORD).ok();
        (record["data"]["coverage"].as_str().unwrap()).contains(r#""observes":true"#)
    });
    dry_run(&lab.direct, &pod("p")).ok();
    stop(proxy);
    run(helm);
    stop(held(&lab));
    run(&format!("{helm} --set acceptUnrunnable=true"));
    let proxy = deployment_command(&lab, HOME).start();
    await_denial(&lab, &pod("p"));
    stop(proxy);

    uninstall("helm uninstall kubegate --namespace kubegate");
    run(&format!("{helm} --set policySelector=engine=kubegate"));
    let proxy = deployment_command(&lab, HOME).start();
    await_denial(&lab, &config_map("c", "pink"));
    dry_run(&lab.direct, &pod("p")).ok();
    stop(proxy);

    // An upgrade from a release whose record names no installation.
    uninstall("helm uninstall kubegate --namespace kubegate");
    let older = json!({"data": {"coverage": r#"{"policies": ["signed"], "rules": []}"#}});
    lab.direct.merge(RECORD, &older).ok();
    run(helm);
    deployment_command(&lab, HOME).start();
}
