use super::*;

#[test]
fn downstreams_follow_their_trigger_their_source_and_their_rule() {
    let lab = Lab::new().firewalled();
    let proxy = lab.serve().start();
    let rules = |color: &str| {
        let list = "namespace: '{ns}', synchronize: true, cloneList: {namespace: '{ns}-home', kinds: [v1/ConfigMap], selector: {matchLabels: {shared: 'yes'}}}";
        let rules = [
            generating("sync", &format!("synchronize: true, {COLOR}")),
            generating("once", COLOR),
            generating(
                "fixed",
                &format!("synchronize: true, data: {{data: {{color: {color}}}}}"),
            ),
            generating(
                "clone",
                "synchronize: true, clone: {namespace: '{ns}', name: source}",
            ),
            rule(
                "list",
                &format!("reportProperties: {{edition: {color}}}, generate: {{{list}}}"),
            ),
        ];
        lab.policy(&rules.concat())
    };
    let sources = format!("/api/v1/namespaces/{}/configmaps", lab.home());
    lab.direct.create(&trigger("earlier", "sync")).ok();
    let policy = lab.direct.apply(&rules("blue")).ok();
    for (name, rule) in [
        ("a", "sync"),
        ("b", "sync"),
        ("o", "once"),
        ("f", "fixed"),
        ("c", "clone"),
        ("l", "list"),
    ] {
        lab.direct.create(&trigger(name, rule)).ok();
    }
    let first = becomes(&lab, "a-made", "red");
    let labels = &first["metadata"]["labels"];
    assert_eq!(labels["generate.kyverno.io/rule-name"], "sync");
    assert_eq!(labels["generate.kyverno.io/trigger-group"], "");
    becomes(&lab, "o-made", "red");

    // A source that is late is waited for aloud, and each copy goes only with its own.
    eventually("the error is shown", || {
        trouble(&lab, &policy).contains("rule clone: will try again for ConfigMap")
    });
    assert_eq!(proxy.count("kubegate_failing_triggers"), 1);
    lab.direct.create(&config_map("source", "green")).ok();
    becomes(&lab, "c-made", "green");
    for name in ["one", "two"] {
        (lab.direct.post(
            &sources,
            &labelled(config_map(name, "grey"), "shared", "yes"),
        ))
        .ok();
        becomes(&lab, name, "grey");
    }
    recolor(&lab, "source", "lime");
    becomes(&lab, "c-made", "lime");

    // Edits are undone in place, even one that takes every mark away.
    recolor(&lab, "a", "pink");
    becomes(&lab, "a-made", "pink");
    lab.direct.put(&config_map("a-made", "black")).ok();
    assert_eq!(
        becomes(&lab, "a-made", "pink")["metadata"]["uid"],
        first["metadata"]["uid"]
    );
    (lab.direct
        .merge(&at("a-made"), &json!({"data": {"extra": "x"}})))
    .ok();
    eventually("the addition is gone", || {
        lab.direct.get(&at("a-made")).ok()["data"] == json!({"color": "pink"})
    });
    let noted = (lab.direct.merge(
        &at("a-made"),
        &json!({"metadata": {"annotations": {"gitops": "x"}}}),
    ))
    .ok();
    for name in ["b-made", "o-made"] {
        lab.direct.delete(&at(name)).ok();
    }
    becomes(&lab, "b-made", "red");
    lab.direct.apply(&rules("navy")).ok();
    becomes(&lab, "f-made", "navy");
    lab.direct.delete(&format!("{sources}/one")).ok();
    goes(&lab, "one");

    // Neither a dry run nor a refused write is a trigger.
    let developer = proxy.client(&lab.plane.tom);
    (developer.post(
        &format!("{CONFIG_MAPS}?dryRun=All"),
        &trigger("dry", "sync"),
    ))
    .ok();
    developer
        .create(&with(
            trigger("invalid", "sync"),
            json!({"data": {"a b": ""}}),
        ))
        .failed(422);
    catch_up(&lab);
    for absent in ["earlier-made", "o-made", "dry-made", "invalid-made"] {
        assert!(!lab.direct.exists(&at(absent)), "{absent}");
    }
    assert_eq!(lab.direct.get(&at("a-made")).ok(), noted);
    eventually("nothing is amiss", || trouble(&lab, &policy).is_empty());

    (lab.direct.merge(
        &at("a"),
        &json!({"metadata": {"labels": {"trigger": null}}}),
    ))
    .ok();
    goes(&lab, "a-made");
    lab.direct.delete(&at("b")).ok();
    goes(&lab, "b-made");

    // A fight with another writer is broken off.
    let mut round = 0;
    eventually("kubegate stops putting it back", || {
        round += 1;
        recolor(&lab, "c-made", &format!("shade-{round}"));
        trouble(&lab, &policy).contains("another writer keeps changing it")
    });

    lab.direct.delete(&path(&policy)).ok();
    goes(&lab, "f-made");
    assert!(lab.direct.exists(&at("two")) && lab.direct.exists(&at("c-made")));
}

#[test]
fn rules_do_not_run_on_for_ever_or_undo_their_own_work() {
    let lab = Lab::new().firewalled();
    let proxy = lab.serve().start();
    let again = |name: &str| {
        format!("data: {{metadata: {{labels: {{trigger: {name}}}}}, data: {{color: red}}}}")
    };
    let listing = "context: [{name: all, apiCall: {urlPath: '/api/v1/namespaces/{ns}/configmaps?labelSelector=drawn', jmesPath: 'items[0].kind || `\"\"`'}}]";
    let drawn = r#"synchronize: true, data: {metadata: {labels: {drawn: 'yes'}}, data: {color: red, password: "{{all}}{{random('[a-z]{20}')}}"}}"#;
    let absent = "context: [{name: made, apiCall: {urlPath: '/api/v1/namespaces/{ns}/limitranges', jmesPath: 'length(items)'}}],
        preconditions: {all: [{key: '{{made}}', operator: Equals, value: 0}]},
        generate: {apiVersion: v1, kind: LimitRange, namespace: '{ns}', name: only, synchronize: true, data: {spec: {limits: []}}}";
    let rules = [
        generating("sync", &format!("synchronize: true, {COLOR}")),
        generating("stops", &again("stops")),
        generating("loops", &again("loops")).replacen(
            "match:",
            "skipBackgroundRequests: false, match:",
            1,
        ),
        rule("absent", absent),
        generating("drawn", drawn).replacen("match:", &format!("{listing}, match:"), 1),
    ];
    let policy = lab.direct.create(&lab.policy(&rules.concat())).ok();
    for name in ["drawn", "stops", "loops", "absent"] {
        lab.direct.create(&trigger(name, name)).ok();
    }
    eventually("the chain is cut", || {
        trouble(&lab, &policy).contains("own writes in a row")
    });
    let made = |name: &str, count| {
        lab.direct
            .exists(&at(&format!("{name}{}", "-made".repeat(count))))
    };
    assert!(made("stops", 1) && !made("stops", 2));
    assert!(made("loops", 10) && !made("loops", 11));
    let drawn = becomes(&lab, "drawn-made", "red");
    recolor(&lab, "absent", "blue");
    catch_up(&lab);
    assert_eq!(becomes(&lab, "drawn-made", "red"), drawn);
    assert!(
        lab.direct
            .exists("/api/v1/namespaces/{ns}/limitranges/only")
    );

    // What a policy said last counts, even if it was said during a pause.
    let until = jiff::Timestamp::now() + jiff::SignedDuration::from_mins(10);
    let data = json!({"data": {"until": until.to_string(), "reason": "test"}});
    let pause = with(named("v1", "ConfigMap", "kubegate-pause"), data);
    let own = format!("/api/v1/namespaces/{}/configmaps", proxy.home);
    let is_running = || proxy.count(r#"kubegate_controller_running{controller="background"}"#) > 0;
    lab.direct.post(&own, &pause).ok();
    eventually("it has stopped", || !is_running());
    let orphaning = json!([{"op": "add", "path": "/spec/rules/3/generate/orphanDownstreamOnPolicyDelete", "value": true}]);
    (lab.direct.send(
        "PATCH",
        &path(&policy),
        "application/json-patch+json",
        orphaning.to_string(),
    ))
    .ok();
    lab.direct.delete(&path(&policy)).ok();
    eventually("the policy is gone", || {
        proxy.count(r#"kubegate_policies{ready="true"}"#) == 0
    });
    lab.direct.delete(&format!("{own}/kubegate-pause")).ok();
    goes(&lab, "drawn-made");
    eventually("the rules are forgotten", || {
        let progress = lab
            .direct
            .get(&format!("{own}/kubegate-background-progress"))
            .ok();
        !progress["data"].to_string().contains("/absent")
    });
    assert!(
        lab.direct
            .exists("/api/v1/namespaces/{ns}/limitranges/only")
    );
}
