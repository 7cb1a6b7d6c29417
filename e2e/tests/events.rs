//! Denials and findings reach people as Events.

use serde_json::{Value, json};

use crate::support::*;

pub(crate) const NEEDS_TEAM: &str = "
- name: team
  match: {any: [{resources: {kinds: [Pod], names: ['*'], namespaces: ['{ns}']}}]}
  validate: {message: pods need a team, pattern: {metadata: {labels: {team: '?*'}}}}
";
pub(crate) const SIZED_NAMES: &str = "
- name: sized
  match: {any: [{resources: {kinds: [Namespace], names: ['{ns}-*']}}]}
  validate: {message: name a size, pattern: {metadata: {name: '*-sm | *-lg'}}}
";

/// The Events that `kubectl describe` shows for a stored object.
pub(crate) fn events_on(lab: &Lab, object: &Value) -> Vec<Value> {
    let uid = object["metadata"]["uid"].as_str().unwrap();
    let list = lab.direct.get(&format!(
        "/api/v1/events?fieldSelector=involvedObject.uid={uid}"
    ));
    let mut events = list.ok()["items"].as_array().unwrap().clone();
    events.retain(|event| event["reason"].as_str().unwrap().starts_with("Policy"));
    events
}

#[track_caller]
pub(crate) fn await_event(lab: &Lab, object: &Value, text: &str) -> Value {
    let says = |event: &Value| event["message"].as_str().unwrap().contains(text);
    let find = || events_on(lab, object).into_iter().find(says);
    eventually(&format!("an Event says {text:?}"), || find().is_some());
    find().unwrap()
}

pub(crate) fn owned_by(object: Value, owner: &Value) -> Value {
    let metadata = &owner["metadata"];
    let reference = json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"],
    });
    with(
        object,
        json!({"metadata": {"ownerReferences": [reference]}}),
    )
}

fn audit(lab: &Lab, rules: &str) -> Value {
    with(
        lab.policy(rules),
        json!({"spec": {"validationFailureAction": "Audit"}}),
    )
}

pub(crate) fn define_anchors(lab: &Lab) {
    let definition = yaml(
        "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: subnamespaceanchors.hnc.x-k8s.io}
spec:
  group: hnc.x-k8s.io
  scope: Namespaced
  names: {kind: SubnamespaceAnchor, plural: subnamespaceanchors}
  versions: [{name: v1alpha2, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]",
    );
    lab.direct.create(&definition).ok();
    eventually("anchors are served", || {
        lab.direct.get(&collection(&anchor("a"))).succeeded()
    });
}

pub(crate) fn anchor(name: &str) -> Value {
    named("hnc.x-k8s.io/v1alpha2", "SubnamespaceAnchor", name)
}

fn check_anchors(lab: &Lab, client: &Client) {
    let (good, bad) = (
        format!("{}-sm", lab.namespace),
        format!("{}-xl", lab.namespace),
    );
    assert_eq!(client.create(&anchor(&good)).warnings(), "");
    let reply = client.create(&anchor(&bad));
    assert_mentions(&reply.warnings(), &[&bad, "would be denied", "name a size"]);
    let annotations = json!({"hnc.x-k8s.io/subnamespace-of": lab.namespace});
    let child = with(
        namespace(&bad),
        json!({"metadata": {"annotations": annotations}}),
    );
    assert!(!client.create(&child).succeeded());
    assert_eq!(
        await_event(lab, &reply.ok(), "name a size")["type"],
        "Warning"
    );
}

#[test]
fn repeated_denials_are_one_event_on_the_policy_and_a_dry_run_makes_none() {
    let lab = Lab::new();
    let proxy = lab.serve().start();
    let admin = proxy.client(&lab.plane.admin);
    let policy = admin.create(&lab.policy(NO_PINK)).ok();
    let dry = admin.post(
        &format!("{CONFIG_MAPS}?dryRun=All"),
        &config_map("dry", "pink"),
    );
    dry.denied_by("no-pink");
    let generated = json!({"metadata": {"name": null, "generateName": "c-"}});
    for _ in 0..3 {
        admin
            .create(&with(config_map("", "pink"), generated.clone()))
            .denied_by("no-pink");
    }
    let note = format!("ConfigMap {}/c-: [no-pink] fail (blocked); ", lab.namespace);
    eventually("the count is 3", || {
        await_event(&lab, &policy, &note)["series"]["count"] == 3
    });
    assert_eq!(events_on(&lab, &policy).len(), 1);
    admin.delete(&path(&policy)).ok();
}

#[test]
fn an_audit_failure_is_told_to_the_object_that_was_really_stored() {
    let lab = Lab::new();
    let rules = "
- name: opaque
  match: {any: [{resources: {kinds: [Secret], namespaces: ['{ns}']}}]}
  validate: {message: 'weak: {{ request.object.data.key }}', deny: {}}";
    let proxy = lab.serve().policy(&audit(&lab, rules)).start();
    let secret = yaml(
        "{apiVersion: v1, kind: Secret, metadata: {generateName: s-}, data: {key: aHVudGVyMg==}}",
    );
    let reply = proxy.client(&lab.plane.tom).create(&secret);
    assert_mentions(&reply.warnings(), &["aHVudGVyMg"]);
    let stored = reply.ok();
    let event = await_event(&lab, &stored, "opaque fail: weak");
    assert_eq!(event["involvedObject"]["name"], stored["metadata"]["name"]);
    assert!(!event.to_string().contains("aHVudGVyMg"), "{event}");
}

#[test]
fn a_denial_goes_to_the_top_owner_and_never_along_a_false_reference() {
    let lab = Lab::new();
    let elsewhere = Lab::on(lab.plane);
    let proxy = lab.enforce(NO_PINK);
    let store = |lab: &Lab, object| lab.direct.create(&object).ok();
    let top = store(&lab, deployment("top"));
    let middle = store(&lab, owned_by(config_map("middle", "blue"), &top));
    let bystander = store(&lab, config_map("bystander", "blue"));
    let foreign = store(&elsewhere, config_map("foreign", "blue"));
    let cycle = store(&lab, config_map("cycle", "blue"));
    let cycle = lab.direct.put(&owned_by(cycle.clone(), &cycle)).ok();
    let wrong_uid = with(bystander.clone(), json!({"metadata": {"uid": "guessed"}}));
    for owner in [&wrong_uid, &foreign, &cycle, &middle] {
        let denied = owned_by(config_map("c", "pink"), owner);
        proxy
            .client(&lab.plane.tom)
            .create(&denied)
            .denied_by("no-pink");
    }
    await_event(&lab, &top, "pink is taken");
    await_event(&lab, &cycle, "pink is taken");
    for object in [&middle, &bystander, &foreign] {
        assert_eq!(events_on(&lab, object), [Value::Null; 0]);
    }
}

#[test]
fn an_anchor_hears_of_its_namespace_through_the_proxy() {
    let lab = Lab::new();
    define_anchors(&lab);
    let proxy = lab.enforce(SIZED_NAMES);
    check_anchors(&lab, &proxy.client(&lab.plane.admin));
}

#[test]
fn an_operator_can_add_a_link() {
    let lab = Lab::new();
    let link = "
source: {resource: services, name: '{{ product.metadata.labels.service }}'}
product:
  resource: configmaps
  object:
    apiVersion: v1
    kind: ConfigMap
    metadata: {name: made, namespace: '{{ source.metadata.namespace }}'}
    data: {color: '{{ source.metadata.name }}'}";
    let serve = |link: &str| {
        lab.serve()
            .rules(NO_PINK)
            .set("--links", &lab.files.write("links.yaml", link))
    };
    let refusal = serve(&link.replace("object:", "objekt:")).refusal();
    assert_mentions(&refusal, &["--links", "links.yaml", "objekt"]);
    let proxy = serve(link).start();
    let tom = proxy.client(&lab.plane.tom);
    let reply = tom.create(&service("pink"));
    assert_mentions(&reply.warnings(), &["ConfigMap made", "pink is taken"]);
    tom.create(&labelled(config_map("made", "pink"), "service", "pink"))
        .denied_by("no-pink");
    await_event(&lab, &reply.ok(), "pink is taken");
}

#[test]
fn writers_that_go_around_the_proxy_are_heard_too() {
    let mut plane = Plane::start(&[]);
    plane.install_crds();
    plane.start_controllers(&["deployment", "replicaset"]);
    let lab = Lab::on(&plane).proxy_only();
    define_anchors(&lab);
    let proxy = lab.serve().webhook().start();
    let admin = proxy.client(&plane.admin);
    admin
        .create(&lab.policy(&format!("{NEEDS_TEAM}{SIZED_NAMES}")))
        .ok();
    let selective = NO_PINK.replace("kinds:", "selector: {matchLabels: {judged: x}}, kinds:");
    admin
        .create(&with(
            audit(&lab, &selective),
            json!({"metadata": {"name": "audit"}}),
        ))
        .ok();
    let judged = |name| labelled(config_map(name, "pink"), "judged", "x");
    let dry_run = |object: &Value| {
        lab.direct
            .post(&format!("{}?dryRun=All", collection(object)), object)
    };
    eventually("the webhook is registered", || {
        !dry_run(&pod("p")).succeeded() && !dry_run(&judged("c")).warnings().is_empty()
    });

    let web = proxy.client(&plane.tom).create(&deployment("web")).ok();
    let event = await_event(&lab, &web, "pods need a team");
    assert_mentions(
        &event.to_string(),
        &["Warning", &format!("Pod {}/web-", lab.namespace)],
    );
    eventually("the retries are counted", || {
        await_event(&lab, &web, "pods need a team")["series"]["count"].as_u64() >= Some(2)
    });
    assert_eq!(events_on(&lab, &web).len(), 1);

    check_anchors(&lab, &lab.direct);

    // A token user's write passes both paths. The second object's count is sent after the first's would be.
    let twice_seen = proxy.client(&plane.tom).create(&judged("twice-seen")).ok();
    let direct = lab.direct.create(&judged("direct")).ok();
    lab.direct
        .merge(&path(&direct), &json!({"data": {"size": "1"}}))
        .ok();
    eventually("both writes are counted", || {
        await_event(&lab, &direct, "pink is taken")["series"]["count"] == 2
    });
    assert_eq!(
        await_event(&lab, &twice_seen, "pink is taken")["series"],
        Value::Null
    );

    let uid = direct["metadata"]["uid"].as_str().unwrap();
    let report = format!("/apis/wgpolicyk8s.io/v1alpha2/namespaces/{{ns}}/policyreports/{uid}");
    eventually("the write is reported", || lab.direct.exists(&report));
    lab.direct
        .merge(&path(&direct), &json!({"metadata": {"labels": null}}))
        .ok();
    eventually("the report goes with the match", || {
        !lab.direct.exists(&report)
    });
}
