//! Every replica serves, and the one that holds the Lease does the background work.

use serde_json::{Value, json};

use crate::support::*;

const LEADS: &[&str] = &["this replica leads"];
const FOLLOWS: &[&str] = &["another replica leads"];
/// Shows how often it ran.
const TALLY: &str = "
- name: tally
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {data: {color: '{{ request.object.data.color }}+'}}}
";

fn lease(lab: &Lab<'_>, home: &str) -> Value {
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{home}/leases/kubegate-leader");
    lab.direct.get(&path).ok()["spec"].take()
}

fn holds_lease(lab: &Lab<'_>, home: &str, proxy: &Proxy) -> bool {
    let holder = lease(lab, home)["holderIdentity"].to_string();
    holder.contains(&format!("_{}_", proxy.port))
}

fn coverage(home: &str) -> String {
    format!("/api/v1/namespaces/{home}/configmaps/kubegate-rules")
}

/// Waits until the leader is the one that was given a rule of this name.
#[track_caller]
fn await_work_of(lab: &Lab<'_>, home: &str, rule: &str) {
    eventually(
        &format!("the replica with {rule} publishes its rules"),
        || {
            lab.direct
                .get(&coverage(home))
                .body
                .to_string()
                .contains(rule)
        },
    );
}

fn replica<'a>(lab: &'a Lab<'a>, home: &str, rule: &str) -> Serve<'a> {
    lab.serve()
        .set("--namespace", home)
        .rules(&NO_PINK.replace("no-pink", rule))
}

/// Rights on what loading policies takes, and on the API groups in `more`.
pub(crate) fn account(lab: &Lab<'_>, more: &[&str]) -> User {
    let own = lab.service_account("limited");
    let name = format!("{}-limited", lab.namespace);
    let basic = [
        "",
        "kyverno.io",
        "policies.kyverno.io",
        "apiextensions.k8s.io",
        "apiregistration.k8s.io",
    ];
    let groups = [&basic, more].concat();
    let rules = json!({"rules": [{"apiGroups": groups, "resources": ["*"], "verbs": ["*"]}]});
    lab.direct
        .create(&with(
            named("rbac.authorization.k8s.io/v1", "ClusterRole", &name),
            rules,
        ))
        .ok();
    let subject = json!({"kind": "User", "name": own.name});
    lab.direct
        .create(&binding("ClusterRoleBinding", &name, &name, subject))
        .ok();
    own
}

#[test]
fn the_lease_is_handed_over_on_sigterm_and_runs_out_after_a_kill() {
    let lab = Lab::new().proxy_only();
    let home = lab.home();
    let mut first = replica(&lab, &home, "of-the-first").start();
    await_work_of(&lab, &home, "of-the-first");
    let second = replica(&lab, &home, "of-the-second").start();
    second.logged(FOLLOWS);
    let pink = config_map("c", "pink");
    second
        .client(&lab.plane.tom)
        .create(&pink)
        .denied_by("of-the-second");
    assert!(holds_lease(&lab, &home, &first));
    assert!(
        !lab.direct
            .get(&coverage(&home))
            .ok()
            .to_string()
            .contains("of-the-second")
    );

    first.terminate();
    assert!(first.exit_status().success());
    assert!(!holds_lease(&lab, &home, &first));
    await_work_of(&lab, &home, "of-the-second");

    let third = replica(&lab, &home, "of-the-third").start();
    third.logged(FOLLOWS);
    drop(second);
    let client = third.client(&lab.plane.tom);
    let mut written = 0;
    eventually("the last replica leads", || {
        written += 1;
        client
            .create(&config_map(&format!("c{written}"), "blue"))
            .ok();
        client.create(&pink).denied_by("of-the-third");
        holds_lease(&lab, &home, &third)
    });
    await_work_of(&lab, &home, "of-the-third");
    assert_eq!(lease(&lab, &home)["leaseTransitions"], 2);
    let stored = lab.direct.get(CONFIG_MAPS).ok();
    assert_eq!(stored["items"].as_array().unwrap().len(), written);
}

#[test]
fn metrics_show_which_replica_runs_each_controller() {
    let lab = Lab::new();
    let home = lab.home();
    let mut first = replica(&lab, &home, "of-the-first").start();
    first.logged(LEADS);
    let second = replica(&lab, &home, "of-the-second").start();
    let running = |proxy: &Proxy| {
        let page = proxy.metrics();
        ["canary", "registration", "native-policies", "scan"].map(|name| {
            let line = format!("kubegate_controller_running{{controller=\"{name}\"}} 1");
            page.contains(&line)
        })
    };
    eventually("the leader runs all", || running(&first) == [true; 4]);
    eventually("the follower runs only its canary", || {
        running(&second) == [true, false, false, false]
    });
    first.terminate();
    assert!(first.exit_status().success());
    eventually("the follower takes over", || running(&second) == [true; 4]);
}

#[test]
fn parts_that_follow_one_collection_share_a_watch() {
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane);
    let watches = || {
        let page = lab.direct.get("/metrics").bytes;
        let line = str::from_utf8(&page).unwrap().lines().find(|line| {
            line.starts_with("apiserver_longrunning_requests{")
                && line.contains("\"mutatingwebhookconfigurations\"")
                && line.contains("\"WATCH\"")
        });
        let count = line.unwrap().rsplit(' ').next().unwrap();
        count.parse::<u32>().unwrap()
    };
    let before = watches();
    // The proxy follows them to predict mutation, and the leader to restore its own.
    let _proxy = lab.enforce(TALLY);
    let most = (0..5).map(|_| watches()).max();
    assert_eq!(most, Some(before + 1));
}

#[test]
fn a_leader_that_is_cut_off_steps_down_and_returns_as_a_follower() {
    let lab = Lab::new().proxy_only();
    let home = lab.home();
    let mut relay = Relay::to(lab.server.port);
    let first = replica(&lab, &home, "of-the-first")
        .through(relay.port)
        .start();
    first.logged(LEADS);
    let second = replica(&lab, &home, "of-the-second").start();
    second.logged(FOLLOWS);
    relay.cut();
    second.logged(LEADS);
    assert_mentions(&first.log(), &["cannot reach the Lease"]);
    relay.restore();
    first.logged(FOLLOWS);
    await_work_of(&lab, &home, "of-the-second");
}

#[test]
fn a_process_that_restarts_in_its_place_does_not_wait_for_itself() {
    let lab = Lab::new().proxy_only();
    let home = lab.home();
    let first = replica(&lab, &home, "before").start();
    first.logged(LEADS);
    let port = first.port;
    drop(first);
    let again = replica(&lab, &home, "after").port(port).start();
    again.logged(LEADS);
    assert!(!again.log().contains(FOLLOWS[0]));
}

#[test]
fn a_write_through_a_follower_is_mutated_once() {
    let lab = Lab::new().with_client_certificates().proxy_only();
    let home = lab.home();
    let serve = || lab.serve().set("--namespace", &home).rules(TALLY).webhook();
    let leader = serve().start();
    let dry = format!("{CONFIG_MAPS}?dryRun=All");
    let color =
        |client: &Client| client.post(&dry, &config_map("c", "blue")).ok()["data"]["color"].take();
    eventually("the webhook mutates", || color(&lab.direct) == "blue+");
    let follower = serve().start();
    follower.logged(FOLLOWS);
    follower.logged(&["the API server reaches the webhook"]);
    for user in lab.developers() {
        let created = follower
            .client(user)
            .create(&config_map(&user.name, "blue"));
        assert_eq!(created.ok()["data"]["color"], "blue+");
    }
    drop((follower, leader));
    lab.kubegate("unregister", &home).ok();
}

#[test]
fn a_replica_that_has_no_policies_leaves_the_lease_to_one_that_has() {
    let lab = Lab::new().proxy_only();
    let own = lab.service_account("leases-only");
    let subject = json!({"kind": "User", "name": own.name});
    lab.direct
        .create(&binding("RoleBinding", "own", "cluster-admin", subject))
        .ok();
    let unready = replica(&lab, &lab.namespace, "unused")
        .kubeconfig(&lab.server.kubeconfig(&own))
        .start_unready();
    eventually("it reports", || {
        lab.direct
            .exists(&format!("{CONFIG_MAPS}/kubegate-instances"))
    });
    let ready = replica(&lab, &lab.namespace, "of-the-ready").start();
    await_work_of(&lab, &lab.namespace, "of-the-ready");
    assert!(holds_lease(&lab, &lab.namespace, &ready) && !unready.log().contains(LEADS[0]));
}

#[test]
fn a_follower_does_not_wait_for_a_webhook_that_the_leader_cannot_register() {
    let lab = Lab::new().proxy_only();
    let home = lab.home();
    let serve = || lab.serve().set("--namespace", &home).rules(TALLY).webhook();
    let address = format!("127.0.0.1:{}", free_port());
    // By hand, as the leader with too few rights is, or that would give way to them.
    let reached = || {
        serve()
            .by_hand()
            .set("--webhook-listen", &address)
            .set("--webhook-url", &format!("https://{address}"))
    };
    let mut former = reached().start();
    former.logged(&["the API server reaches the webhook"]);
    let kubeconfig = lab
        .server
        .kubeconfig(&account(&lab, &["coordination.k8s.io"]));
    let leader = serve().kubeconfig(&kubeconfig).start();
    leader.logged(FOLLOWS);
    former.terminate();
    former.exit_status();
    leader.logged(&["cannot register the webhook"]);
    // The canary that the former leader left now reaches the follower.
    let follower = reached().start();
    follower.logged(&["the API server reaches the webhook"]);
    let mutating = format!(
        "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/kubegate-{home}"
    );
    lab.direct.delete(&mutating);
    let dry = format!("{CONFIG_MAPS}?dryRun=All");
    eventually("the webhook no longer mutates", || {
        lab.direct.post(&dry, &config_map("c", "blue")).body["data"]["color"] == "blue"
    });
    let created = follower
        .client(&lab.plane.tom)
        .create(&config_map("c", "blue"));
    assert_eq!(created.ok()["data"]["color"], "blue+");
    let metrics = follower.metrics();
    let previews = metrics
        .lines()
        .find_map(|line| line.strip_prefix("kubegate_previews_total "));
    assert!(
        previews.unwrap().parse::<u32>().unwrap() <= 2,
        "{previews:?}"
    );
    drop((follower, leader));
    lab.kubegate("unregister", &home).ok();
}
