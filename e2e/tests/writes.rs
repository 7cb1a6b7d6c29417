//! Whatever form a write takes, the object that would be stored is the one that is judged.

use serde_json::json;

use crate::support::*;

#[test]
fn every_form_of_create_is_judged() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(NO_PINK);
    for user in lab.developers() {
        let client = proxy.client(user);
        for form in Form::CREATES {
            let name = form.name(&user.name);
            let stored = format!("{CONFIG_MAPS}/{name}");
            form.write(&client, &name, "pink").denied_by("no-pink");
            assert!(!lab.direct.exists(&stored), "{form:?}");
            let reply = form.write(&client, &name, "blue");
            assert_eq!(reply.code, 201, "{form:?}: {reply}");
            assert_eq!(reply.body, lab.direct.get(&stored).ok(), "{form:?}");
        }
    }
}

#[test]
fn every_form_of_update_is_judged() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(NO_PINK);
    for user in lab.developers() {
        let client = proxy.client(user);
        for form in Form::UPDATES {
            let name = form.name(&user.name);
            let before = lab.direct.create(&config_map(&name, "blue")).ok();
            form.write(&client, &name, "pink").denied_by("no-pink");
            assert_eq!(lab.direct.get(&path(&before)).ok(), before, "{form:?}");
            form.write(&client, &name, "green").ok();
            assert_eq!(
                lab.direct.get(&path(&before)).ok()["data"]["color"],
                "green",
                "{form:?}"
            );
        }
    }
}

#[test]
fn a_denial_names_each_failing_policy_rule_message_and_path() {
    let lab = Lab::new();
    let sized = "
- name: sized
  match: {any: [{resources: {kinds: [ConfigMap]}}]}
  validate: {message: give a size, pattern: {data: {size: '?*'}}}";
    let proxy = lab.enforce(&format!("{NO_PINK}{sized}"));
    let reply = proxy
        .client(&lab.plane.tom)
        .create(&config_map("c", "pink"));
    // YAML may fold a long message.
    let message = reply
        .failed(403)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert_mentions(
        &message,
        &[
            &format!(
                "resource ConfigMap/{0}/c was blocked due to the following policies {0}:",
                lab.namespace
            ),
            "pink is taken. rule no-pink failed at path /data/color/",
            "give a size. rule sized failed at path /data/size/",
        ],
    );
    assert_eq!(reply.body["reason"], "Forbidden");
}

#[test]
fn a_service_that_leaves_its_type_to_the_default_is_judged_as_cluster_ip() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(
        "
- name: not-cluster-ip
  match: {any: [{resources: {kinds: [Service]}}]}
  validate: {pattern: {spec: {type: '!ClusterIP'}}}",
    );
    let client = proxy.client(&lab.plane.carol);
    let typed = |kind| with(service("s"), json!({"spec": {"type": kind}}));
    client
        .create(&typed("ClusterIP"))
        .denied_by("not-cluster-ip");
    client.create(&service("s")).denied_by("not-cluster-ip");
    assert!(!lab.direct.exists(&path(&service("s"))));
    client.create(&typed("NodePort")).ok();
}

#[test]
fn rules_see_the_object_as_the_server_defaults_and_normalises_it() {
    let lab = Lab::new();
    let proxy = lab.enforce(
        &[
            deny_when(
                "defaulted",
                "{kinds: [Pod], names: [defaulted]}",
                "request.object.spec.restartPolicy == 'Always'",
            ),
            deny_when(
                "dropped",
                "{kinds: [Pod], names: [dropped]}",
                "!contains(keys(request.object.spec), 'hostNetwork')",
            ),
            deny_when(
                "canonical",
                "{kinds: [Pod], names: [canonical]}",
                "request.object.spec.containers[0].resources.limits.cpu == '1'",
            ),
            deny_when(
                "encoded",
                "{kinds: [Secret]}",
                "request.object.data.word == 'b3Blbg=='",
            ),
            deny_when(
                "custom",
                "{kinds: [Widget]}",
                "request.object.spec.size == 'huge'",
            ),
        ]
        .concat(),
    );
    let widget = lab.define_widgets(
        &json!({"type": "object", "properties": {"size": {"type": "string", "default": "huge"}}}),
    );
    let mut limited = pod("canonical");
    limited["spec"]["containers"][0]["resources"] = json!({"limits": {"cpu": "1000m"}});
    let client = proxy.client(&lab.plane.tom);
    client.create(&pod("defaulted")).denied_by("defaulted");
    client
        .create(&with(
            pod("dropped"),
            json!({"spec": {"hostNetwork": false}}),
        ))
        .denied_by("dropped");
    client.create(&limited).denied_by("canonical");
    client
        .create(&with(
            named("v1", "Secret", "s"),
            json!({"stringData": {"word": "open"}}),
        ))
        .denied_by("encoded");
    client
        .create(&with(widget.clone(), json!({"spec": {}})))
        .denied_by("custom");
    client
        .create(&with(widget, json!({"spec": {"size": "small"}})))
        .ok();
}

#[test]
fn kubectl_commands_are_judged() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(
        &[
            deny_when(
                "pinned",
                "{kinds: [Deployment]}",
                "ends_with(request.object.spec.template.spec.containers[0].image, ':latest')",
            ),
            deny_when(
                "no-temp",
                "{kinds: [Deployment]}",
                "request.object.metadata.labels.tier == 'temp'",
            ),
            deny_when(
                "no-pause",
                "{kinds: [Deployment]}",
                "request.object.spec.paused == `true`",
            ),
            deny_when(
                "few",
                "{kinds: [Deployment/scale]}",
                "request.object.spec.replicas > `3`",
            ),
        ]
        .concat(),
    );
    let kubectl = |arguments| proxy.kubectl(&lab.plane.carol, arguments);
    kubectl("create deployment web --image app:latest").fails_with("pinned");
    kubectl("create deployment web --image app:1").ok();
    kubectl("set image deployment/web app=app:latest").fails_with("pinned");
    kubectl("label deployment web tier=temp").fails_with("no-temp");
    kubectl("rollout pause deployment/web").fails_with("no-pause");
    kubectl("scale deployment web --replicas 4").fails_with("few");
    kubectl("scale deployment web --replicas 3").ok();
    lab.files.write(
        "temp.json",
        labelled(deployment("web"), "tier", "temp").to_string(),
    );
    kubectl("apply --filename temp.json").fails_with("no-temp");
    let stored = lab.direct.get(&path(&deployment("web"))).ok();
    assert_eq!(stored["spec"]["replicas"], 3);
    assert_eq!(stored["metadata"]["generation"], 2);
}

#[test]
fn helm_releases_are_judged() {
    let lab = Lab::new();
    let proxy = lab.enforce(NO_PINK);
    lab.files.write(
        "chart/Chart.yaml",
        "{apiVersion: v2, name: paint, version: 1.0.0}",
    );
    lab.files.write(
        "chart/templates/map.yaml",
        config_map("c", "{{ .Values.color }}").to_string(),
    );
    let helm = |arguments| proxy.helm(&lab.plane.tom, arguments);
    let stored = format!("{CONFIG_MAPS}/c");
    helm("install first ./chart --set color=pink").fails_with("no-pink");
    assert!(!lab.direct.exists(&stored));
    helm("install second ./chart --set color=blue").ok();
    helm("upgrade second ./chart --set color=pink").fails_with("no-pink");
    assert_eq!(lab.direct.get(&stored).ok()["data"]["color"], "blue");
}

#[test]
fn a_dry_run_is_judged_and_stores_nothing() {
    let lab = Lab::new();
    let proxy = lab.enforce(NO_PINK);
    let (client, dry) = (
        proxy.client(&lab.plane.tom),
        format!("{CONFIG_MAPS}?dryRun=All"),
    );
    client
        .post(&dry, &config_map("c", "pink"))
        .denied_by("no-pink");
    assert_eq!(
        client.post(&dry, &config_map("c", "blue")).ok()["data"]["color"],
        "blue"
    );
    assert!(!lab.direct.exists(&format!("{CONFIG_MAPS}/c")));
}

#[test]
fn unusual_spellings_of_a_request_do_not_escape() {
    let lab = Lab::new().proxy_only();
    let proxy = lab.enforce(&deny_when(
        "no-pink",
        "{kinds: [ConfigMap]}",
        "request.object.data.color == 'pink'",
    ));
    let client = proxy.client(&lab.plane.tom);
    for spelling in [
        "/api/v1/namespaces/{ns}%2Fconfigmaps",
        "/api/v1/namespaces/{ns}/config%6daps",
        "/api/v1/namespaces/{ns}/configmaps/",
    ] {
        lab.direct
            .post(&format!("{spelling}?dryRun=All"), &config_map("c", "pink"))
            .ok();
        let reply = client.post(spelling, &config_map("c", "pink"));
        assert!([400, 403].contains(&reply.code), "{spelling}: {reply}");
    }
    let repeated =
        r#"{"metadata": {"name": "c"}, "data": {"color": "pink"}, "data": {"size": "s"}}"#;
    client
        .send("POST", CONFIG_MAPS, JSON, repeated)
        .denied_by("no-pink");
    let tables = client.header("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io");
    tables.create(&config_map("c", "pink")).denied_by("no-pink");
    assert!(!lab.direct.exists(&format!("{CONFIG_MAPS}/c")));
    assert_eq!(
        tables.create(&config_map("c", "blue")).ok()["kind"],
        "Table"
    );
}

#[test]
fn a_put_that_creates_is_a_create() {
    let lab = Lab::new().proxy_only();
    let proxy = lab.enforce(&deny_when(
        "no-new",
        "{kinds: [Service], operations: [CREATE]}",
        "`true`",
    ));
    let client = proxy.client(&lab.plane.tom);
    client.put(&service("s")).denied_by("no-new");
    assert_eq!(lab.direct.put(&service("s")).code, 201);
    client.put(&labelled(service("s"), "tier", "web")).ok();
}

#[test]
fn eviction_and_binding_are_judged_by_their_bodies() {
    let lab = Lab::new().with_client_certificates();
    let rules = [
        deny_when(
            "gently",
            "{kinds: [Pod/eviction]}",
            "request.object.deleteOptions.gracePeriodSeconds == `1`",
        ),
        deny_when(
            "not-there",
            "{kinds: [Pod/binding]}",
            "request.object.target.name == 'reserved'",
        ),
    ];
    let proxy = lab
        .serve()
        .rules(&rules.concat())
        .flag("--no-default-exclusions")
        .start();
    let client = proxy.client(&lab.plane.carol);
    let stored = path(&lab.direct.create(&pod("p")).ok());
    let bind = |node| {
        client.post(
            &format!("{stored}/binding"),
            &with(
                named("v1", "Binding", "p"),
                json!({"target": {"name": node}}),
            ),
        )
    };
    bind("reserved").denied_by("not-there");
    bind("ordinary").ok();
    assert_eq!(lab.direct.get(&stored).ok()["spec"]["nodeName"], "ordinary");
    let evict = |seconds: u32| {
        let eviction = with(
            named("policy/v1", "Eviction", "p"),
            json!({"deleteOptions": {"gracePeriodSeconds": seconds}}),
        );
        client.post(&format!("{stored}/eviction"), &eviction)
    };
    evict(1).denied_by("gently");
    assert!(lab.direct.get(&stored).ok()["metadata"]["deletionTimestamp"].is_null());
    evict(30).ok();
    assert!(lab.direct.get(&stored).ok()["metadata"]["deletionTimestamp"].is_string());
}

#[test]
fn a_write_that_no_rule_matches_reaches_the_server_once() {
    let lab = Lab::new();
    let proxy = lab.enforce(NO_PINK);
    let secret = named("v1", "Secret", "s");
    proxy.client(&lab.plane.tom).create(&secret).ok();
    let seen = lab.audited(&collection(&secret), |event| event["verb"] == "create");
    assert_eq!(seen.len(), 1, "{seen:?}");
}

#[test]
fn a_proxy_subresource_is_judged_and_never_previewed() {
    let lab = Lab::new();
    let proxy = lab.enforce(&deny_when(
        "no-reset",
        "{kinds: [Pod/proxy]}",
        "contains(request.object.path, 'reset')",
    ));
    // The Pod has no address, so the server answers for it.
    let behind = format!("{}/proxy", path(&lab.direct.create(&pod("p")).ok()));
    let client = proxy.client(&lab.plane.tom);
    client
        .post(&format!("{behind}/reset"), &json!({}))
        .denied_by("no-reset");
    assert_ne!(
        client.post(&format!("{behind}/count"), &json!({})).code,
        403
    );
    let seen = lab.audited(&behind, |event| {
        event["requestURI"].as_str().unwrap().ends_with("/count")
    });
    assert_eq!(seen.len(), 1, "{seen:?}");
}

#[test]
fn an_aggregated_api_is_judged_and_never_previewed() {
    // An API that goes away would break discovery for the tests that share a control plane.
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane);
    let api = lab.serve_gadgets();

    let proxy = lab.enforce(&deny_when(
        "no-pink",
        "{kinds: [Gadget]}",
        "request.object.color == 'pink'",
    ));
    let client = proxy.client(&plane.tom);
    client.create(&gadget("pink")).denied_by("no-pink");
    assert!(
        !client
            .merge(&path(&gadget("blue")), &json!({"color": "pink"}))
            .succeeded()
    );
    client.create(&gadget("blue")).ok();
    let writes: Vec<_> = api
        .requests()
        .into_iter()
        .filter(|request| !request.starts_with("GET"))
        .collect();
    assert!(
        writes.len() == 1 && !writes[0].contains("dryRun"),
        "{writes:?}"
    );
}
