//! Background work that waits: after an upgrade, and beside Kyverno.

use std::time::Duration;

use super::*;

const TTL: &str = "cleanup.kyverno.io/ttl";

/// Gives each ServiceAccount `app-*` a ConfigMap `<name>-<account>`.
fn generating(lab: &Lab, name: &str) -> Value {
    let rules = "
- name: settings
  match: {any: [{resources: {kinds: [ServiceAccount], names: ['app-*'], namespaces: ['{ns}']}}]}
  generate:
    generateExisting: true
    apiVersion: v1
    kind: ConfigMap
    name: 'NAME-{{ request.object.metadata.name }}'
    namespace: '{ns}'
    data: {data: {word: plain}}
";
    policy(lab, name, &rules.replace("NAME", name))
}

fn hold_of(lab: &Lab, policy: &Value) -> String {
    let stored = lab.direct.get(&path(policy)).ok();
    let mut conditions = stored["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    let held = conditions.find(|it| it["type"] == "BackgroundHeld");
    held.map(Value::to_string).unwrap_or_default()
}

fn exists(lab: &Lab, name: &str) -> bool {
    lab.direct.exists(&format!("{CONFIG_MAPS}/{name}"))
}

fn expiring(name: &str) -> Value {
    labelled(config_map(name, "grey"), TTL, "2001-01-01")
}

/// What aggregation would put in the chart's role.
fn open_config_maps_to_ttl(lab: &Lab, home: &str) {
    let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch", "delete"]});
    let name = format!("kubegate-{home}:cleanup-controller");
    let role = named("rbac.authorization.k8s.io/v1", "ClusterRole", &name);
    (lab.direct.create(&with(role, json!({"rules": [rule]})))).ok();
}

#[test]
fn an_upgrade_shows_what_dormant_policies_would_do_and_waits_for_the_word() {
    let lab = Lab::new().proxy_only();
    let (home, laptop) = (lab.home(), laptop(&lab));
    open_config_maps_to_ttl(&lab, &home);
    let own = format!("/api/v1/namespaces/{home}/configmaps");
    // What every earlier release leaves behind.
    (lab.direct
        .post(&own, &named("v1", "ConfigMap", "kubegate-instances")))
    .ok();
    let [old, other, file] = ["old", "other", "file"].map(|name| generating(&lab, name));
    let account = named("v1", "ServiceAccount", "app-a");
    for object in [&old, &other, &account, &expiring("expired")] {
        lab.direct.create(object).ok();
    }
    let serve = || lab.serve().policy(&file).set("--namespace", &home);
    let replicas = std::thread::scope(|scope| {
        let start = || scope.spawn(|| serve().start());
        [start(), start()].map(|it| it.join().unwrap())
    });
    let command = format!("kubegate background approve ClusterPolicy/old --namespace {home}");
    eventually("the status says so", || {
        hold_of(&lab, &old).contains(&command)
    });
    await_alarm(&lab, "default", "BackgroundHeld", &command);
    await_alarm(&lab, &home, "BackgroundHeld", "ClusterPolicy/file");
    await_alarm(&lab, &home, "BackgroundHeld", TTL);

    // Creation times count in seconds.
    std::thread::sleep(Duration::from_secs(1));
    lab.direct.create(&generating(&lab, "new")).ok();
    lab.direct.create(&expiring("later")).ok();
    eventually("what came later runs", || {
        exists(&lab, "new-app-a") && !exists(&lab, "later")
    });
    for replica in &replicas {
        replica.logged(&["waits for approval", "ClusterPolicy/old"]);
        assert!(replica.count("kubegate_background_held{reason=\"AwaitingApproval\"}") >= 3);
    }
    let run = |line: &str| laptop.run(&format!("kubegate {line} --namespace {home}"));
    let doctor = run("doctor").out;
    assert_mentions(
        &doctor,
        &["kubegate background plan", "ClusterPolicy/other"],
    );
    laptop.home.write("file.json", file.to_string());
    let waiting = format!("ClusterPolicy/file, ClusterPolicy/old, ClusterPolicy/other, {TTL}\n");
    let shown = [
        &waiting,
        "create",
        "/old-app-a",
        "/file-app-a",
        "delete",
        "/expired",
    ];
    let plan = run("background plan --policies file.json").ends(0, &shown);
    assert!(!plan.out.contains("new-app-a"));
    run("background approve olde").ends(2, &["there is no policy olde"]);
    assert!(!exists(&lab, "old-app-a"));

    run("background approve old").ends(0, &["approved: old"]);
    eventually("it runs", || {
        exists(&lab, "old-app-a") && hold_of(&lab, &old).is_empty()
    });
    let record = format!("{own}/kubegate-upgrade");
    lab.direct.delete(&record).ok();
    eventually("the record is restored", || lab.direct.exists(&record));
    drop(replicas);
    let flags = serve().set("--approve-background", "ClusterPolicy/file");
    let _restarted = flags.flag("--leader-elect=false").start();
    eventually("the flag approves", || exists(&lab, "file-app-a"));
    assert!(!exists(&lab, "other-app-a") && exists(&lab, "expired"));
    run("background approve").ends(0, &["everything"]);
    eventually("the rest runs", || {
        exists(&lab, "other-app-a") && !exists(&lab, "expired")
    });
}

#[test]
fn kyvernos_controllers_keep_their_work_until_they_stop_and_a_tenants_do_not() {
    let lab = Lab::new().proxy_only();
    let theirs = lab.home();
    let lease = |namespace: &str, component: &str| {
        let spec = json!({"spec": {
            "holderIdentity": "a", "leaseDurationSeconds": 600, "renewTime": format!("{:.6}", jiff::Timestamp::now()),
        }});
        let name = format!("kyverno-{component}-controller");
        let all = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
        (lab.direct.post(
            &all,
            &with(named("coordination.k8s.io/v1", "Lease", &name), spec),
        ))
        .ok();
        format!("{all}/{name}")
    };
    lease(&lab.namespace, "background");
    lease(&lab.namespace, "cleanup");
    let background = lease(&theirs, "background");
    let deployments = format!("/apis/apps/v1/namespaces/{theirs}/deployments");
    (lab.direct
        .post(&deployments, &deployment("corp-cleanup-controller")))
    .ok();
    let scale_cleanup = |count: u8| {
        let status = json!({"status": {"replicas": count, "readyReplicas": count}});
        (lab.direct.merge(
            &format!("{deployments}/corp-cleanup-controller/status"),
            &status,
        ))
        .ok();
    };
    scale_cleanup(1);
    let account = json!({"kind": "ServiceAccount", "namespace": theirs, "name": "controller"});
    let grant = binding(
        "ClusterRoleBinding",
        "corp:background-controller",
        "view",
        account,
    );
    let policy = generating(&lab, "made");
    let account = named("v1", "ServiceAccount", "app-a");
    for object in [&grant, &policy, &account, &expiring("expired")] {
        lab.direct.create(object).ok();
    }

    let home = format!("{theirs}-own");
    lab.direct.create(&namespace(&home)).ok();
    open_config_maps_to_ttl(&lab, &home);
    let proxy = lab.serve().set("--namespace", &home).start();
    let sign = format!("Lease {theirs}/kyverno-background-controller");
    eventually("the status says so", || {
        hold_of(&lab, &policy).contains(&sign)
    });
    await_metric(&proxy, "background_held{reason=\"KyvernoRunning\"} 2");
    assert!(exists(&lab, "expired"));
    scale_cleanup(0);
    eventually("the TTL label is taken over", || !exists(&lab, "expired"));
    assert!(!exists(&lab, "made-app-a"));
    (lab.direct
        .merge(&background, &json!({"spec": {"holderIdentity": ""}})))
    .ok();
    // This is a first install, so nothing waits for approval either.
    eventually("generation is taken over", || {
        exists(&lab, "made-app-a") && hold_of(&lab, &policy).is_empty()
    });
    lab.direct.delete(&path(&grant)).ok();
}

#[test]
fn apply_shows_what_a_policy_would_write_before_it_is_installed() {
    let lab = Lab::new();
    let laptop = laptop(&lab);
    let secret = with(
        named("v1", "Secret", "s"),
        json!({"stringData": {"word": "sesame"}}),
    );
    for object in [
        &named("v1", "ServiceAccount", "app-a"),
        &secret,
        &config_map("junk", "grey"),
    ] {
        lab.direct.create(object).ok();
    }
    let mutating = "
- name: mark
  match: {any: [{resources: {kinds: [ServiceAccount], names: ['app-*'], namespaces: ['{ns}']}}]}
  mutate:
    mutateExistingOnPolicyUpdate: true
    targets: [{apiVersion: v1, kind: Secret, name: s, namespace: '{ns}'}]
    patchStrategicMerge: {metadata: {labels: {copy: '{{ target.data.word }}'}}}
";
    let junk = json!({"kinds": ["ConfigMap"], "names": ["junk"], "namespaces": [lab.namespace]});
    let spec = json!({"spec": {"schedule": "0 0 1 1 *", "match": {"any": [{"resources": junk}]}}});
    let cleanup = with(
        named("kyverno.io/v2", "ClusterCleanupPolicy", "sweep"),
        spec,
    );
    let policies = json!([
        generating(&lab, "made"),
        policy(&lab, "marks", mutating),
        cleanup
    ]);
    laptop.home.write("policies.json", policies.to_string());
    laptop.home.write(
        "new.json",
        named("v1", "ServiceAccount", "app-b").to_string(),
    );

    let apply = "kubegate apply --cluster policies.json";
    let text = laptop
        .run(apply)
        .ends(0, &["WOULD", "/made-app-a", "ClusterCleanupPolicy/sweep"]);
    let json = laptop
        .run(&format!("{apply} -r new.json -o json"))
        .ends(0, &[]);
    let report: Value = serde_json::from_str(&json.out).unwrap();
    let line = |it: &Value| format!("{} {}", it["action"], it["object"]["name"]).replace('"', "");
    let mut writes = Vec::from_iter(
        report["plan"]["writes"]
            .as_array()
            .unwrap()
            .iter()
            .map(line),
    );
    writes.sort();
    let expected = "change s, create made-app-a, delete junk";
    assert_eq!(writes.join(", "), expected);
    let both = laptop
        .run(&format!("{apply} -r new.json --explain"))
        .ends(0, &["/made-app-b", "/s is mutated"]);
    let yaml = laptop
        .run(&format!("{apply} -r new.json -o yaml"))
        .ends(0, &["name: app-b"]);
    let printed = [text, json, both, yaml].map(|it| it.out + &it.err).concat();
    assert!(!printed.contains("sesame") && !printed.contains("c2VzYW1l"));
    assert!(exists(&lab, "junk") && !exists(&lab, "made-app-a") && !exists(&lab, "made-app-b"));
    assert!(lab.direct.get(&path(&secret)).ok()["metadata"]["labels"].is_null());
}
