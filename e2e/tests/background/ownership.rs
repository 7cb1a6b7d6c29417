use super::*;

#[test]
fn what_kyverno_made_is_taken_over_and_nothing_else_is_touched() {
    let lab = Lab::new().firewalled();
    let claimed = |name: &str, labels: Value| {
        let mut all = json!({"policy-name": lab.namespace, "policy-namespace": "", "rule-name": "sync",
            "trigger-kind": "ConfigMap", "trigger-namespace": lab.namespace});
        all = with(all, labels);
        let all = all.as_object().unwrap().iter();
        let labels = Value::from_iter(
            all.map(|(key, it)| (format!("generate.kyverno.io/{key}"), it.clone())),
        );
        lab.direct
            .create(&with(
                config_map(name, "stale"),
                json!({"metadata": {"labels": labels}}),
            ))
            .ok()
    };
    let uid = |object: &Value| object["metadata"]["uid"].clone();
    let recent = lab.direct.create(&trigger("recent", "sync")).ok();
    lab.direct.create(&trigger("old", "sync")).ok();
    let inherited = [
        claimed("recent-made", json!({"trigger-uid": uid(&recent)})),
        claimed("old-made", json!({"trigger-name": "old"})),
    ];
    let mut foreign = vec![
        claimed("forged", json!({"trigger-uid": uid(&recent)})),
        claimed("without-trigger", json!({"trigger-uid": "gone"})),
        lab.direct.create(&config_map("taken-made", "mine")).ok(),
    ];
    let mut policy = lab.policy(&generating("sync", &format!("synchronize: true, {COLOR}")));
    policy = lab
        .direct
        .create(&labelled(policy, "engine", "kubegate"))
        .ok();
    let proxy = lab
        .serve()
        .flag("--policy-selector=engine=kubegate")
        .start();

    for (name, before) in ["recent-made", "old-made"].into_iter().zip(&inherited) {
        assert_eq!(uid(&becomes(&lab, name, "red")), uid(before));
    }
    // A signature does not travel to another name.
    let marks = becomes(&lab, "recent-made", "red")["metadata"].take();
    let marks =
        json!({"metadata": {"labels": marks["labels"], "annotations": marks["annotations"]}});
    foreign.push(
        lab.direct
            .create(&with(config_map("copy", "mine"), marks))
            .ok(),
    );
    lab.direct.create(&trigger("taken", "sync")).ok();
    eventually("the clash is shown", || {
        trouble(&lab, &policy).contains("no policy generated it")
    });
    lab.kubegate("doctor", &proxy.home)
        .fails_with("no policy generated it");
    for name in ["taken", "recent"] {
        lab.direct.delete(&at(name)).ok();
    }
    goes(&lab, "recent-made");

    // A policy that is left to another engine has not been deleted.
    let progress = format!(
        "/api/v1/namespaces/{}/configmaps/kubegate-background-progress",
        proxy.home
    );
    let is_known = || {
        lab.direct.get(&progress).body["data"]
            .to_string()
            .contains("/sync")
    };
    eventually("the rule is known", is_known);
    (lab.direct.merge(
        &path(&policy),
        &json!({"metadata": {"labels": {"engine": "other"}}}),
    ))
    .ok();
    eventually("the rule is forgotten", || !is_known());
    assert!(lab.direct.exists(&at("old-made")));
    for object in foreign {
        assert_eq!(lab.direct.get(&path(&object)).ok(), object);
    }
}

#[test]
fn losing_the_policies_definition_deletes_nothing() {
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane).proxy_only();
    let home = lab.home();
    let _proxy = lab.serve().set("--namespace", &home).start();
    let rules = generating("sync", &format!("synchronize: true, {COLOR}"));
    lab.direct.create(&lab.policy(&rules)).ok();
    lab.direct.create(&trigger("a", "sync")).ok();
    let made = becomes(&lab, "a-made", "red");
    let progress = format!("/api/v1/namespaces/{home}/configmaps/kubegate-background-progress");
    let is_known = || {
        lab.direct.get(&progress).body["data"]
            .to_string()
            .contains("/sync")
    };
    eventually("the rule is known", is_known);
    let definition =
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusterpolicies.kyverno.io";
    lab.direct.delete(definition).ok();
    eventually("the rule is forgotten", || !is_known());
    assert_eq!(lab.direct.get(&at("a-made")).ok(), made);
}
