//! Who may lead, and what a process that was started by hand can do to an installation.

use serde_json::{Value, json};

use crate::support::*;

const LEADS: &str = "this replica leads";
const YIELDS: &str = "leaves leading to another";

/// All that the API server enforces for the installation in `home`.
fn enforcement(lab: &Lab, home: &str) -> Vec<Value> {
    let list = |resource| {
        let selector = format!("labelSelector=app.kubernetes.io/instance={home}");
        let path = format!("/apis/admissionregistration.k8s.io/v1/{resource}?{selector}");
        lab.direct.get(&path).ok()["items"].take()
    };
    crate::install::REGISTRATIONS.map(list).into()
}

fn has_backstop(lab: &Lab, home: &str) -> bool {
    enforcement(lab, home)[2..]
        .iter()
        .all(|found| *found != json!([]))
}

fn by_hand<'a>(lab: &'a Lab<'a>, home: &str) -> Serve<'a> {
    lab.serve().by_hand().set("--namespace", home)
}

fn stop(mut proxy: Proxy) {
    proxy.terminate();
    proxy.exit_status();
}

#[test]
fn a_process_that_may_not_use_the_lease_leads_only_when_told_that_it_is_alone() {
    let lab = Lab::new();
    let home = lab.home();
    let own = crate::replicas::account(&lab, &[]);
    let kubeconfig = lab.server.kubeconfig(&own);
    let serve = || {
        lab.serve()
            .kubeconfig(&kubeconfig)
            .set("--namespace", &home)
    };
    let policy = lab.direct.create(&lab.policy(NO_PINK)).ok();
    let has_status = || !lab.direct.get(&path(&policy)).ok()["status"].is_null();

    let barred = serve().start();
    barred.logged(&["ERROR", "may not use the Lease", "forbidden"]);
    (barred
        .client(&lab.plane.tom)
        .create(&config_map("c", "pink")))
    .denied_by("no-pink");
    lab.kubegate("doctor", &home)
        .fails_with("does not lead: it may not use the Lease");
    assert!(!has_status());
    stop(barred);

    let _alone = serve().flag("--leader-elect=false").start();
    eventually("it writes status", has_status);
    let _rival = by_hand(&lab, &home).start();
    eventually("both report that they are ready", || {
        let record = format!("/api/v1/namespaces/{home}/configmaps/kubegate-instances");
        let instances = lab.direct.get(&record).ok()["data"].to_string();
        instances.matches(r#"isReady\":true"#).count() == 2
    });
    lab.kubegate("doctor", &home).fails_with("but is not alone");
}

#[test]
fn a_process_without_its_namespace_leads_once_that_exists() {
    let lab = Lab::new();
    let homeless = by_hand(&lab, "{ns}-home").start();
    homeless.logged(&["ERROR", "may not use the Lease", "not found"]);
    assert!(!homeless.log().contains(LEADS));
    lab.home();
    homeless.logged(&[LEADS]);
}

#[test]
fn only_the_explicit_flag_removes_the_backstop_and_what_is_left_raises_an_alarm() {
    let lab = Lab::new().with_values(json!({"backstop": false}));
    let home = lab.home();
    lab.direct.create(&lab.policy(NO_PINK)).ok();
    let first = by_hand(&lab, &home).flag("--backstop").webhook().start();
    eventually("every path is registered", || {
        (enforcement(&lab, &home).iter()).all(|found| *found != json!([]))
    });
    stop(first);
    let before = enforcement(&lab, &home);

    let trial = by_hand(&lab, &home).start();
    trial.logged(&["ERROR", "native policies from another run"]);
    trial.logged(&["ERROR", "webhook configurations from another run"]);
    eventually("there is an Event", || {
        let events = lab.direct.get(&format!("/api/v1/namespaces/{home}/events"));
        events.to_string().contains("StaleEnforcement")
    });
    stop(trial);
    assert_eq!(enforcement(&lab, &home), before);

    let _installed = lab.serve().set("--namespace", &home).start();
    eventually("the chart's backstop=false removes it", || {
        enforcement(&lab, &home)[2..] == [json!([]), json!([])]
    });
}

#[test]
fn a_trial_never_leads_for_an_installation_even_one_that_is_down() {
    let lab = Lab::new();
    let home = lab.home();
    lab.direct.create(&lab.policy(NO_PINK)).ok();
    let installed = lab.serve().set("--namespace", &home).start();
    eventually("the backstop is installed", || has_backstop(&lab, &home));
    stop(installed);
    let before = enforcement(&lab, &home);

    let trial = by_hand(&lab, &home).flag("--backstop").webhook();
    let trial = trial.set("--policy-selector", "takes=none").start();
    trial.logged(&[YIELDS, "kept for the installation"]);
    lab.kubegate("doctor", &home).fails_with("With no leader");
    assert_eq!(enforcement(&lab, &home), before);

    let role = format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/kubegate-{home}");
    lab.direct.delete(&role).ok();
    trial.logged(&[LEADS]);
}

#[test]
fn a_leader_that_was_started_by_hand_gives_way_to_a_better_one() {
    let lab = Lab::new();
    let home = lab.home();
    lab.direct.create(&lab.policy(NO_PINK)).ok();
    let bare = by_hand(&lab, &home).start();
    bare.logged(&[LEADS]);
    let fuller = by_hand(&lab, &home).flag("--backstop").start();
    bare.logged(&[YIELDS, "a backstop that this process does not"]);
    eventually("the backstop is installed", || has_backstop(&lab, &home));
    let installed = lab.serve().set("--namespace", &home).start();
    fuller.logged(&[YIELDS, &installed.account()]);
    installed.logged(&[LEADS]);
}
