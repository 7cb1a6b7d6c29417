use super::*;

#[test]
fn a_new_leader_does_what_was_missed_and_repeats_nothing() {
    let lab = Lab::new().firewalled();
    let home = lab.home();
    let start = || {
        (lab.serve()
            .set("--namespace", &home)
            .flag("--leader-elect=false"))
        .start()
    };
    let append = "mutate: {targets: [{apiVersion: v1, kind: ConfigMap, namespace: '{ns}', name: tally}],
        patchStrategicMerge: {data: {color: '{{target.data.color}}+{{request.object.metadata.name}}'}}}";
    let rules = [
        generating("sync", &format!("synchronize: true, {COLOR}")),
        generating("once", COLOR),
        generating("late", "clone: {namespace: '{ns}', name: source}"),
        generating(
            "drawn",
            r#"synchronize: true, data: {data: {color: red, password: "{{random('[a-z]{20}')}}"}}"#,
        ),
        generating("gone", COLOR).replace(r#""kinds":"#, r#""operations":["DELETE"],"kinds":"#),
        rule("append", append),
    ];
    let proxy = start();
    let policy = lab.direct.create(&lab.policy(&rules.concat())).ok();
    let doomed = lab.policy(&generating(
        "doomed",
        &format!("synchronize: true, {COLOR}"),
    ));
    let doomed = lab
        .direct
        .create(&with(doomed, json!({"metadata": {"name": "doomed"}})))
        .ok();
    lab.direct.create(&config_map("tally", "0")).ok();
    for name in ["kept", "edited", "lost", "orphaned", "unmatched", "changed"] {
        lab.direct.create(&trigger(name, "sync")).ok();
    }
    for name in ["once", "late", "drawn", "gone", "append", "doomed"] {
        lab.direct.create(&trigger(name, name)).ok();
    }
    becomes(&lab, "doomed-made", "red");
    becomes(&lab, "tally", "0+append");
    let last = lab.direct.create(&trigger("last", "once")).ok();
    let progress = format!("/api/v1/namespaces/{home}/configmaps/kubegate-background-progress");
    eventually("the progress is stored", || {
        let entries = lab.direct.get(&progress).body["data"].take();
        let entries = entries.as_object().into_iter().flatten();
        let mut entries = entries.map(|it| yaml(it.1.as_str().unwrap()));
        let wanted: u64 = last["metadata"]["resourceVersion"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap();
        entries.any(|it| it[1]["seen"]["configmaps"]["resourceVersion"].as_u64() >= Some(wanted))
    });
    let untouched = || ["kept-made", "drawn-made"].map(|name| lab.direct.get(&at(name)).ok());
    let before = untouched();
    drop(proxy);

    for name in ["lost-made", "orphaned", "once-made", "gone"] {
        lab.direct.delete(&at(name)).ok();
    }
    lab.direct.delete(&path(&doomed)).ok();
    recolor(&lab, "edited-made", "black");
    recolor(&lab, "changed", "blue");
    (lab.direct.merge(
        &at("unmatched"),
        &json!({"metadata": {"labels": {"trigger": null}}}),
    ))
    .ok();
    lab.direct.create(&config_map("source", "green")).ok();
    lab.direct.create(&trigger("second", "append")).ok();
    // More than a feed's buffer, or a page of a list.
    for number in 0..120 {
        lab.direct
            .create(&trigger(&format!("new-{number}"), "once"))
            .ok();
    }

    let proxy = start();
    for name in ["lost", "edited", "gone", "new-0", "new-119"] {
        becomes(&lab, &format!("{name}-made"), "red");
    }
    becomes(&lab, "changed-made", "blue");
    becomes(&lab, "late-made", "green");
    for name in ["orphaned-made", "unmatched-made", "doomed-made"] {
        goes(&lab, name);
    }
    catch_up(&lab);
    becomes(&lab, "tally", "0+append+second");
    assert_eq!(untouched(), before);
    assert!(!lab.direct.exists(&at("once-made")));
    eventually("nothing is amiss", || trouble(&lab, &policy).is_empty());
    let made = lab.audited(CONFIG_MAPS, |_| true);
    let creates = made.iter().filter(|it| {
        it["verb"] == "create"
            && it["user"]["username"] == proxy.account().as_str()
            && it["objectRef"]["name"]
                .as_str()
                .is_some_and(|name| name.starts_with("new-"))
    });
    assert_eq!(creates.count(), 120);
}
