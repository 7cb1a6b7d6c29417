//! `doctor` tells what it cannot see from what is off, and its lines agree with each other.

use serde_json::{Value, json};

use crate::support::*;

const ADMISSION: &str = "admissionregistration.k8s.io";

struct Diagnosis(Value);

impl Diagnosis {
    #[track_caller]
    fn of(lab: &Lab, user: &User, home: &str, code: i32) -> Self {
        let laptop = Laptop::with(&lab.server.kubeconfig(user));
        let run = laptop.run(&format!("kubegate doctor --namespace {home} --output json"));
        Self(serde_json::from_str(&run.ends(code, &[]).out).unwrap())
    }

    /// The status of each line of these checks.
    fn statuses(&self, checks: &str) -> String {
        let lines = self.0["checks"].as_array().unwrap();
        let of = |check| lines.iter().filter(move |line| line["check"] == check);
        let all = checks.split(' ').flat_map(of);
        Vec::from_iter(all.map(|line| line["status"].as_str().unwrap())).join(" ")
    }

    /// `paths` is what the rule is covered by, and what it may be.
    #[track_caller]
    fn says(&self, statuses: &str, paths: &Value) -> &Self {
        let found = self.statuses("policies proxy pause webhook backstop");
        assert_eq!(found, statuses, "{:#}", self.0);
        let rule = &self.0["rules"][0];
        assert_eq!(
            json!([rule["paths"], rule["unknown"]]),
            *paths,
            "{:#}",
            self.0
        );
        self
    }
}

/// A user who may get and list these resources, and do nothing else.
fn reader(lab: &Lab, name: &str, groups: &[&str], resources: &[&str]) -> User {
    let (user, name) = (
        lab.service_account(name),
        format!("{}-{name}", lab.namespace),
    );
    let rules = json!({"rules": [
        {"apiGroups": groups, "resources": resources, "verbs": ["get", "list"]},
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]},
    ]});
    let role = named("rbac.authorization.k8s.io/v1", "ClusterRole", &name);
    lab.direct.create(&with(role, rules)).ok();
    let subject = json!({"kind": "User", "name": user.name});
    let grant = binding("ClusterRoleBinding", &name, &name, subject);
    lab.direct.create(&grant).ok();
    eventually("the role counts", || {
        lab.server.client(&user).get("/api/v1/nodes").succeeded()
    });
    user
}

fn installed(lab: &Lab) -> Proxy {
    lab.direct.create(&lab.policy(NO_PINK)).ok();
    let proxy = lab.serve().start();
    eventually("the backstop is installed", || {
        let status = &lab.direct.get(&path(&lab.policy(NO_PINK))).ok()["status"];
        status.to_string().contains("Enforced")
    });
    proxy
}

#[test]
fn what_a_user_may_not_read_is_unknown_and_neither_off_nor_broken() {
    let lab = Lab::new();
    let proxy = installed(&lab);
    let examine = |user: &User, code| Diagnosis::of(&lab, user, &proxy.home, code);
    let every_path = json!(["proxy", "webhook", "backstop"]);
    examine(&lab.plane.admin, 0).says("ok ok ok ok", &json!([every_path, null]));

    let nobody = examine(&lab.service_account("nobody"), 2);
    nobody.says(
        "unknown unknown unknown unknown unknown",
        &json!([null, null]),
    );
    assert_eq!(nobody.statuses("crds kyverno"), "ok unknown");
    assert_eq!(nobody.0["healthy"], false);

    let policy_groups = ["kyverno.io", "policies.kyverno.io"];
    let unseen = json!([[], ["proxy", "webhook", "backstop", "scan"]]);
    let author = reader(&lab, "author", &policy_groups, &["*"]);
    examine(&author, 2).says("ok unknown unknown unknown unknown", &unseen);

    let groups = [&policy_groups[..], &[ADMISSION]].concat();
    let auditor = reader(&lab, "auditor", &groups, &["*"]);
    examine(&auditor, 2).says("ok unknown unknown unknown unknown", &unseen);

    let viewer = reader(&lab, "viewer", &[""], &["configmaps"]);
    let seen = examine(&viewer, 2);
    let paths = json!([["proxy"], ["webhook", "backstop"]]);
    seen.says("unknown ok unknown unknown", &paths);
    assert_eq!(seen.statuses("rbac"), "unknown");
    let text = Laptop::with(&lab.server.kubeconfig(&viewer))
        .run(&format!("kubegate doctor --namespace {}", proxy.home))
        .ends(2, &["proxy (cannot see: webhook, backstop)"]);
    assert!(
        !text.out.contains("Healthy") && !text.out.contains(" off"),
        "{}",
        text.out
    );
}

#[test]
fn no_path_is_ok_while_it_enforces_nothing() {
    let lab = Lab::new();
    let mut proxy = installed(&lab);
    let home = proxy.home.clone();
    let examine = |code| Diagnosis::of(&lab, &lab.plane.admin, &home, code);
    let nothing = json!([[], null]);

    Laptop::with(&lab.server.kubeconfig(&lab.plane.admin))
        .run(&format!(
            "kubegate pause --for 10m --reason test --namespace {home}"
        ))
        .ends(0, &[]);
    // Its native policy is not installed until the pause ends, and that is no fault.
    let added = with(lab.policy(NO_PINK), json!({"metadata": {"name": "z"}}));
    lab.direct.create(&added).ok();
    examine(0).says("ok ok warning warning warning", &nothing);
    lab.kubegate("resume", &home).ok();

    // With no replica, the native policies still deny.
    proxy.terminate();
    assert!(proxy.exit_status().success());
    let stopped = examine(1);
    stopped.says("ok broken broken broken", &json!([[], ["backstop"]]));
    assert!(!stopped.0.to_string().contains("all Ready"));

    lab.kubegate("unregister", &home).ok();
    let serve = lab.serve().set("--namespace", &home);
    let _observer = serve.flag("--observe").start();
    examine(0).says("ok ok warning warning warning", &nothing);
}
