//! `--policy-selector`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::*;

const OURS: &str = "engine in (kubegate,both),!retired";

fn ours(policy: Value) -> Value {
    labelled(policy, "engine", "kubegate")
}

fn forbidding(lab: &Lab, color: &str) -> Value {
    let policy = policy(lab, color, &NO_PINK.replace("pink", color));
    with(policy, json!({"spec": {"background": true}}))
}

fn relabel(client: &Client, policy: &Value, engine: Option<&str>) -> Reply {
    let labels = json!({"metadata": {"labels": {"engine": engine}}});
    client.merge(&path(policy), &labels)
}

#[test]
fn a_selector_means_what_it_does_to_the_api_server() {
    let lab = Lab::new().proxy_only();
    let samples = json!([
        {}, {"a": ""}, {"a": "x"}, {"a": "y", "b": "3"}, {"b": "10"}, {"b": "x"}, {"in": "notin"},
        {"example.com/a": "X_1.z"},
    ]);
    let mut file = String::new();
    for (number, labels) in samples.as_array().unwrap().iter().enumerate() {
        let (name, marks) = (
            format!("sample{number}"),
            json!({"metadata": {"labels": labels}}),
        );
        let stored = with(config_map(&name, "blue"), marks.clone());
        lab.direct.create(&stored).ok();
        file += &format!("{}\n---\n", with(policy(&lab, &name, NO_PINK), marks));
    }
    let laptop = laptop(&lab);
    laptop.home.write("policies.yaml", file);
    let long = format!("a={}", "x".repeat(64));
    #[rustfmt::skip]
    let selectors = [
        "", " ", "a", "!a", "! a", "a=x", "a==x", " a = x ", "a!=x", "a=", "a!=", "a=,!b", "a in (x,y)",
        "a in(x)", "a notin ( x , y )", "a in ()", "a in (x,)", "a notin (,)", "b>3", "b < 10", "b>2,b<4",
        "a in (x,y),b", "in in (notin)", "in=notin", "example.com/a=X_1.z", "a,!a",
        // The server refuses these.
        ",", "a,", ",a", "a b", "=x", "a===x", "a=x y", "a=(x)", "!a=x", "!", "!!a", "a in", "a in x",
        "a in (x", "a in (x))", "a in (x y)", "a in (x) b", "a inn (x)", "a>x", "a>", "a>-1", "a>=1",
        "b>99999999999999999999", "a=*", "a=-x", "-a", "/a", "a/", "A.com/a", "a/b/c", "é", "a;b", &long,
    ];
    for selector in selectors {
        let query = utf8_percent_encode(selector, NON_ALPHANUMERIC);
        let listed = (lab.direct).get(&format!("{CONFIG_MAPS}?labelSelector={query}"));
        let run = laptop.run(&format!(
            "kubegate backstop policies.yaml '--policy-selector={selector}'"
        ));
        assert_eq!(
            run.err.contains("invalid value"),
            listed.code == 400,
            "{selector:?}: {run:?} {listed}"
        );
        let named = |text: &str| -> BTreeSet<usize> {
            let has = |number: &usize| text.contains(&format!("sample{number}"));
            (0..8).filter(has).collect()
        };
        let theirs = named(&listed.body["items"].to_string());
        assert_eq!(named(&run.out), theirs, "{selector:?}: {run:?}");
    }
    let refusal = lab.serve().set("--policy-selector", "a=b,c in d").refusal();
    assert_mentions(&refusal, &["--policy-selector", "in `c in d`", "brackets"]);
}

#[test]
fn only_selected_policies_are_run_reviewed_and_given_a_status() {
    let plane = plane();
    let lab = Lab::on(&plane).proxy_only();
    let (pink, grey) = (ours(forbidding(&lab, "pink")), forbidding(&lab, "grey"));
    let signed = policy(&lab, "signed", SIGNED);
    for color in ["pink", "grey"] {
        lab.direct.create(&config_map(color, color)).ok();
    }
    for policy in [&pink, &grey, &signed] {
        lab.direct.create(policy).ok();
    }
    let serve = lab.serve().webhook().flag("--backstop");
    let proxy = (serve.set("--policy-selector", OURS))
        .set("--exception-namespace", "*")
        .start();
    let client = proxy.client(&plane.admin);
    let denies = |client: &Client, color| dry_run(client, &config_map("c", color)).code == 403;
    let listed = |path: &str| lab.direct.get(path).ok().to_string();
    let registered =
        |resource| listed(&format!("/apis/admissionregistration.k8s.io/v1/{resource}"));
    let reports = || listed("/apis/wgpolicyk8s.io/v1alpha2/policyreports");

    eventually("every path has the selected policy", || {
        denies(&lab.direct, "pink")
            && registered("validatingwebhookconfigurations").contains("configmaps")
            && registered("validatingadmissionpolicies").contains("no-pink")
            && reports().contains("no-pink")
            && listed(&path(&pink)).contains("Succeeded")
    });
    assert!(denies(&client, "pink"));
    for client in [&client, &lab.direct] {
        assert!(!denies(client, "grey"));
        dry_run(client, &pod("p")).ok();
    }
    assert!(!registered("validatingwebhookconfigurations").contains("pods"));
    assert!(!(registered("validatingadmissionpolicies") + &reports()).contains("no-grey"));
    let laptop = laptop(&lab);
    let doctor = laptop.run("kubegate doctor");
    let doctor = doctor.ends(0, &["leaves out 2", "no-pink", "nothing runs the policies"]);
    assert!(!doctor.out.contains("no-grey"));
    laptop
        .home
        .write("c.json", config_map("c", "grey").to_string());
    let compare = "kubegate compare -f c.json --policy-selector";
    (laptop.run(&format!("{compare} engine"))).ends(0, &["the cluster's policies (1)"]);
    (laptop.run(&format!("{compare} other"))).ends(2, &["that --policy-selector takes"]);

    // What is left to Kyverno may be anything, until a label would make it ours.
    for (name, writer) in [("by-proxy", &client), ("by-webhook", &lab.direct)] {
        let theirs = policy(&lab, name, SIGNED);
        let reply = writer.create(&theirs);
        assert_eq!(reply.warnings(), "");
        reply.ok();
        let reply = relabel(writer, &theirs, Some("kubegate"));
        assert_mentions(reply.failed(reply.code), &["verifyImages"]);
        assert_eq!(writer.delete(&path(&theirs)).warnings(), "");
    }
    for policy in [&grey, &signed] {
        assert_eq!(lab.direct.get(&path(policy)).ok()["status"], Value::Null);
    }
    // One apply may hand a policy back and give it a rule that only Kyverno runs.
    let blue = forbidding(&lab, "blue");
    client.apply(&ours(blue)).ok();
    client.apply(&policy(&lab, "blue", SIGNED)).ok();

    for _ in 0..2 {
        relabel(&client, &grey, Some("both")).ok();
        assert!(denies(&client, "grey"));
        eventually("the backstop has it", || {
            registered("validatingadmissionpolicybindings").contains("grey")
        });
        relabel(&client, &grey, None).ok();
        dry_run(&client, &config_map("c", "grey")).ok();
    }
    relabel(&lab.direct, &grey, Some("kubegate")).ok();
    eventually("it is scanned", || reports().contains("no-grey"));
    relabel(&lab.direct, &grey, Some("kyverno")).ok();
    eventually("it is let go", || {
        !denies(&lab.direct, "grey") && !reports().contains("no-grey")
    });

    let spec = json!({"spec": {
        "exceptions": [{"policyName": "pink", "ruleNames": ["*"]}],
        "match": {"any": [{"resources": {"kinds": ["ConfigMap"], "names": ["c"]}}]},
    }});
    let exception = with(named("kyverno.io/v2", "PolicyException", "e"), spec);
    client.create(&labelled(exception, "retired", "yes")).ok();
    assert!(!denies(&client, "pink"));

    // Kyverno writes the status of selected policies too, and the two must not race for ever.
    let status = format!("{}/status", path(&pink));
    let is_restored = || listed(&path(&pink)).contains("rulecount");
    eventually("the status is written", is_restored);
    let started = Instant::now();
    for _ in 0..4 {
        let undone = json!({"status": {"rulecount": null}});
        lab.direct.merge(&status, &undone).ok();
        eventually("the status is restored", is_restored);
    }
    // Each restoration waits four times as long as the last. A slow machine only adds to that.
    assert!(started.elapsed() > Duration::from_millis(200 + 800 + 3200));
}

#[test]
fn the_reply_waits_out_a_backstop_policy_that_is_installed_late() {
    const NATIVES: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    let plane = plane();
    let lab = Lab::on(&plane).proxy_only();
    let serve = lab.serve().flag("--backstop");
    let proxy = serve.set("--policy-selector", OURS).start();
    let (client, grey) = (proxy.client(&plane.admin), ours(forbidding(&lab, "grey")));
    client.create(&grey).ok();
    let installed = || lab.direct.get(NATIVES).ok()["items"][0].clone();
    eventually("it is installed", || !installed().is_null());
    // The finalizer keeps the leader from removing it until the test lets go.
    let fresh = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy",
        "metadata": {"resourceVersion": null, "uid": null, "managedFields": null, "finalizers": ["example.com/held"]},
    });
    let native = with(installed(), fresh);

    // Stands in for a leader that has not heard yet that the policy is gone. On a busy machine it
    // may come after the reply, which shows nothing, so it tries again.
    eventually("a reply waits for a late native policy", || {
        relabel(&client, &grey, Some("kubegate")).ok();
        eventually("it is installed", || !installed().is_null());
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| relabel(&client, &grey, None).ok());
            eventually("it is removed", || installed().is_null());
            std::thread::sleep(Duration::from_millis(300));
            lab.direct.post(NATIVES, &native).ok();
            std::thread::sleep(Duration::from_secs(3));
            let has_waited = !writer.is_finished();
            let release = json!({"metadata": {"finalizers": null}});
            lab.direct.merge(&path(&native), &release).ok();
            writer.join().unwrap();
            eventually("it is removed again", || installed().is_null());
            has_waited
        })
    });
}

#[test]
fn the_selector_narrows_files_too_and_says_what_it_leaves_out() {
    let lab = Lab::new().proxy_only();
    let policies = [
        ours(forbidding(&lab, "pink")),
        forbidding(&lab, "grey"),
        policy(&lab, "signed", SIGNED),
    ];
    let file = (lab.files).write(
        "all.yaml",
        policies.map(|it| it.to_string()).join("\n---\n"),
    );
    let serve = lab.serve().set("--policies", &file);
    let proxy = serve.set("--policy-selector", OURS).start();
    let client = proxy.client(&lab.plane.tom);
    dry_run(&client, &config_map("c", "pink")).denied_by("no-pink");
    dry_run(&client, &config_map("c", "grey")).ok();
    proxy.logged(&["WARN", "all.yaml", "leaves out ClusterPolicy signed"]);

    let laptop = laptop(&lab);
    let exec = |selector: &str, color: &str| {
        laptop.run(&format!(
            "kubegate exec --policies {file} --policy-selector {selector} -- \
             kubectl create configmap {color} --from-literal color={color}"
        ))
    };
    exec("engine", "pink").ends(1, &["no-pink"]);
    exec("engine", "grey").ends(0, &["leaves out ClusterPolicy grey"]);
    exec("other", "blue").ends(125, &["that --policy-selector takes"]);
}
