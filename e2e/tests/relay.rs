//! Behind a firewall, the backstop's denials still reach people.

use serde_json::{Value, json};

use crate::events::{
    NEEDS_TEAM, SIZED_NAMES, anchor, await_event, define_anchors, events_on, owned_by,
};
use crate::support::*;

/// Stores a policy, and waits until the API server denies `bad` by itself.
fn enforce(lab: &Lab, rules: &str, bad: &Value) -> Value {
    let policy = lab.direct.create(&lab.policy(rules)).ok();
    eventually("the backstop denies", || !refusal(lab, bad).is_empty());
    policy
}

fn refusal(lab: &Lab, object: &Value) -> String {
    let reply = (lab.direct).post(&format!("{}?dryRun=All", collection(object)), object);
    reply.body["message"].as_str().unwrap_or("").to_owned()
}

fn counted(proxy: &Proxy, lab: &Lab) -> u64 {
    let series = format!(
        "kubegate_backstop_denials_total{{policy=\"{}\",rule=\"team\"}} ",
        lab.namespace
    );
    let page = proxy.metrics();
    let value = page.lines().find_map(|line| line.strip_prefix(&series));
    value.map_or(0, |value| value.parse().unwrap())
}

fn workload(kind: &str, name: &str) -> Value {
    with(deployment(name), json!({"kind": kind}))
}

/// Writes an Event into the lab's namespace as the controller of `about` would.
fn failed_create(lab: &Lab, about: &Value, message: &str, at: jiff::Timestamp) -> Value {
    let metadata = &about["metadata"];
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "e-"},
        "involvedObject": {
            "apiVersion": about["apiVersion"], "kind": about["kind"],
            "namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"],
        },
        "type": "Warning", "reason": "FailedCreate", "message": format!("Error creating: {message}"), "count": 1,
        // With these, the server lets an Event be about an object in another namespace.
        "eventTime": format!("{at:.6}"), "action": "Create", "reportingComponent": "test", "reportingInstance": "test",
    });
    lab.server.client(&lab.plane.tom).create(&event).ok()
}

#[test]
fn each_controllers_denial_goes_to_its_top_owner_and_the_policy() {
    let mut plane = Plane::start(&[]);
    plane.install_crds();
    plane.start_controllers(&["deployment", "replicaset", "statefulset", "job"]);
    let lab = Lab::on(&plane).firewalled();
    let proxy = lab.serve().start();
    let policy = enforce(&lab, NEEDS_TEAM, &pod("p"));

    let template = with(pod("p"), json!({"spec": {"restartPolicy": "Never"}}));
    let job = with(
        named("batch/v1", "Job", "once"),
        json!({"spec": {"template": {"spec": template["spec"]}}}),
    );
    for (object, pod) in [
        (deployment("web"), "web-"),
        (workload("StatefulSet", "db"), "db-0"),
        (job, "once-"),
    ] {
        let owner = lab.direct.create(&object).ok();
        let pod = format!("Pod {}/{pod}", lab.namespace);
        let ending = format!(
            "was blocked by policy {}/team: pods need a team",
            lab.namespace
        );
        let event = await_event(&lab, &owner, &ending);
        assert_mentions(&event.to_string(), &[&pod, "Warning", "kubegate-backstop"]);
        let on_policy = await_event(&lab, &policy, &pod).to_string();
        assert_mentions(&on_policy, &[": [team] fail (blocked); pods need a team"]);
        eventually("the retries are counted", || {
            await_event(&lab, &owner, &ending)["series"]["count"].as_u64() >= Some(2)
        });
        assert_eq!(events_on(&lab, &owner).len(), 1);
    }
    assert!(counted(&proxy, &lab) >= 6);
    lab.direct.delete(&path(&policy)).ok();
    eventually("the series goes with its policy", || {
        counted(&proxy, &lab) == 0
    });
}

#[test]
fn a_forged_event_reaches_neither_another_namespace_nor_the_policy() {
    let lab = Lab::new().firewalled();
    let elsewhere = Lab::on(lab.plane);
    let _proxy = lab.serve().start();
    let both = format!("'{{ns}}', {}", elsewhere.namespace);
    let policy = enforce(&lab, &NEEDS_TEAM.replace("'{ns}'", &both), &pod("p"));
    let store = |lab: &Lab, object| lab.direct.create(&object).ok();
    let foreign = store(&elsewhere, workload("ReplicaSet", "foreign"));
    let bystander = store(&lab, workload("ReplicaSet", "bystander"));
    let outside = lab.direct.get("/api/v1/namespaces/default").ok();
    let own = store(&lab, owned_by(workload("ReplicaSet", "own"), &outside));

    let (now, forged) = (jiff::Timestamp::now(), refusal(&lab, &pod("forged-abcde")));
    let wrong_uid = with(bystander.clone(), json!({"metadata": {"uid": "guessed"}}));
    failed_create(&lab, &foreign, &forged, now);
    failed_create(&lab, &wrong_uid, &forged, now);
    failed_create(
        &lab,
        &bystander,
        &forged.replace("rule team", "rule x"),
        now,
    );
    // Events are relayed in order, so this one comes after any of those.
    failed_create(&lab, &own, &refusal(&lab, &pod("own-abcde")), now);
    await_event(&lab, &own, "pods need a team");
    await_event(&lab, &policy, "/own-: ");
    assert_eq!(events_on(&lab, &policy).len(), 1);
    for object in [&foreign, &bystander, &outside] {
        assert_eq!(events_on(&lab, object), [Value::Null; 0]);
    }
    lab.direct.delete(&path(&policy)).ok();
}

#[test]
fn a_new_leader_relays_recent_events_and_an_old_one_only_when_it_recurs() {
    let lab = Lab::new().firewalled();
    let home = lab.home();
    let serve = || lab.serve().set("--namespace", &home).start();
    let mut first = serve();
    let policy = enforce(&lab, NEEDS_TEAM, &pod("p"));
    first.terminate();
    first.exit_status();

    let [old, recent] =
        ["old", "recent"].map(|it| lab.direct.create(&workload("ReplicaSet", it)).ok());
    let (now, message) = (jiff::Timestamp::now(), refusal(&lab, &pod("p-abcde")));
    let earlier = now - jiff::SignedDuration::from_mins(10);
    let stale = failed_create(&lab, &old, &message, earlier);
    failed_create(&lab, &recent, &message, now);
    let second = serve();
    await_event(&lab, &recent, "pods need a team");
    lab.direct.put(&labelled(stale.clone(), "a", "b")).ok();
    let marker = lab.direct.create(&workload("ReplicaSet", "marker")).ok();
    failed_create(&lab, &marker, &message, now);
    await_event(&lab, &marker, "pods need a team");
    assert_eq!(events_on(&lab, &old), [Value::Null; 0]);
    assert_eq!(counted(&second, &lab), 1);

    // The relay must outlast a watch request.
    eventually("a request has ended", || {
        let series = "reconciles_total{controller=\"failed-creates\",result=\"success\"} 0";
        !second.metrics().contains(series)
    });
    lab.direct.merge(&path(&stale), &json!({"count": 4})).ok();
    await_event(&lab, &old, "pods need a team");
    assert_eq!(counted(&second, &lab), 4);
    lab.direct.delete(&path(&policy)).ok();
}

#[test]
fn an_anchor_hears_that_its_missing_namespace_would_be_denied() {
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane).firewalled();
    let proxy = lab.serve().start();
    define_anchors(&lab);
    let name = |end: &str| format!("{}-{end}", lab.namespace);
    let store = |end: &str| lab.direct.create(&anchor(&name(end))).ok();
    lab.direct.create(&namespace(&name("built"))).ok();
    let [good, built, early] = ["a-sm", "built", "early"].map(store);

    enforce(&lab, SIZED_NAMES, &namespace(&name("xl")));
    let note = format!(
        "the Namespace {} that this SubnamespaceAnchor asks for would be denied by policy {}/sized: ",
        name("early"),
        lab.namespace
    );
    assert_eq!(await_event(&lab, &early, &note)["type"], "Warning");
    // By the second of these, only the watch can be at work.
    for end in ["late", "later"] {
        await_event(&lab, &store(end), "name a size");
    }
    assert_eq!(events_on(&lab, &early).len(), 1);
    for object in [&good, &built] {
        assert_eq!(events_on(&lab, object), [Value::Null; 0]);
    }

    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/kubegate";
    let mut rules = lab.direct.get(role).ok()["rules"].take();
    (rules.as_array_mut().unwrap())
        .retain(|rule| rule["apiGroups"][0] != "hnc.x-k8s.io" || rule["verbs"][0] == "get");
    lab.direct.merge(role, &json!({"rules": rules})).ok();
    lab.kubegate("doctor", &proxy.home)
        .fails_with("may not list, watch subnamespaceanchors");
}

#[test]
fn nothing_is_predicted_while_the_webhook_is_live() {
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane);
    define_anchors(&lab);
    let _proxy = lab.enforce(SIZED_NAMES);
    let name = format!("{}-xl", lab.namespace);
    let source = lab.direct.create(&anchor(&name)).ok();
    // A prediction would come after two seconds.
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert_eq!(events_on(&lab, &source), [Value::Null; 0]);
}
