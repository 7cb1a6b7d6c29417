//! A direct write gets the engine's verdict under generated policies, as match conditions or as the
//! native policies of a running kubegate. With kubegate gone, little changes.

use serde_json::{Value, json};

use super::differential::filled;
use super::generate::Generator;
use crate::support::*;

const OBJECTS: usize = 6;

#[test]
fn a_custom_resource_gets_the_engines_verdict_even_in_an_outage() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).with_client_certificates();
    let sample = lab
        .define_widgets(&json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    compare(&lab, &sample, 12, Generator::policy, |named, generator| {
        filled(&named, generator.content())
    });
}

#[test]
fn a_built_in_kind_gets_the_engines_verdict_even_in_an_outage() {
    let plane = Plane::start(&[]);
    compare_pod_templates(&Lab::on(&plane).with_client_certificates());
}

#[test]
fn a_built_in_kind_gets_the_engines_verdict_behind_a_firewall() {
    let plane = Plane::start(&[]);
    compare_pod_templates(&Lab::on(&plane).with_client_certificates().firewalled());
}

fn compare_pod_templates(lab: &Lab) {
    let sample = named("v1", "PodTemplate", "t");
    compare(
        lab,
        &sample,
        36,
        Generator::pod_template_policy,
        |named, generator| {
            let (metadata, spec) = (generator.content()["metadata"].take(), generator.pod_spec());
            with(
                named,
                json!({"metadata": metadata, "template": {"spec": spec}}),
            )
        },
    );
}

/// Each of the `policies` has a namespace of its own, so that no other's condition hides its own.
fn compare(
    lab: &Lab,
    sample: &Value,
    policies: usize,
    policy: fn(&mut Generator, &str, &str) -> Vec<Value>,
    fill: fn(Value, &mut Generator) -> Value,
) {
    let (mut generator, plane) = (Generator::seeded(), lab.plane);
    lab.make_administrator(&plane.carol);
    let collection_in = |number: usize| collection(sample).replace("{ns}", &format!("g{number}"));
    let generated = |name: String, generator: &mut Generator| {
        fill(
            with(sample.clone(), json!({"metadata": {"name": name}})),
            generator,
        )
    };
    let (mut documents, mut stored) = (Vec::new(), Vec::new());
    for number in 0..policies {
        let name = format!("g{number}");
        lab.direct
            .create(&labelled(
                namespace(&name),
                "parity",
                &(number % 2).to_string(),
            ))
            .ok();
        documents.extend(policy(&mut generator, &format!("p{number}"), &name));
        for index in 0..OBJECTS {
            let object = generated(format!("w{index}"), &mut generator);
            stored.push((
                number,
                lab.direct.post(&collection_in(number), &object).ok(),
            ));
        }
    }
    // Its native policy is written last.
    let last = with(lab.policy(NO_PINK), json!({"metadata": {"name": "z"}}));
    let all =
        json!({"apiVersion": "v1", "kind": "List", "items": ([&documents[..], &[last]].concat())});
    let proxy = lab
        .serve()
        .policy(&all)
        .set("--exception-namespace", "*")
        .start();
    eventually("one path is in force", || {
        super::denies(&lab.direct, &config_map("c", "pink"))
            && (proxy.metrics().contains("kubegate_backstop_active 0")
                || proxy.log().contains("cannot reach the webhook"))
    });
    let is_native = proxy.metrics().contains("kubegate_backstop_active 1");
    plane.await_admission();
    assert!(
        !proxy
            .log()
            .contains("refuses the webhook's match conditions")
    );

    // A certificate user's write through the proxy skips the webhook.
    let (proxied, direct) = (proxy.client(&plane.carol), lab.server.client(&plane.carol));
    let rules = lab
        .direct
        .get("/api/v1/namespaces/kubegate/configmaps/kubegate-rules")
        .ok();
    let rules: Value = serde_json::from_str(rules["data"]["coverage"].as_str().unwrap()).unwrap();
    let is_complete = |number: usize| {
        let all = rules["rules"].as_array().unwrap().iter();
        (all.filter(|it| it["policy"] == format!("p{number}"))).all(|it| it["notes"].is_null())
    };
    let mut cases = Vec::new();
    for (number, old) in &stored {
        let name = old["metadata"]["name"].as_str().unwrap();
        let (item, version) = (
            format!("{}/{name}", collection_in(*number)),
            &old["metadata"]["resourceVersion"],
        );
        let changed = with(
            generated(name.to_owned(), &mut generator),
            json!({"metadata": {"resourceVersion": version}}),
        );
        let created = generated(name.replace('w', "wx"), &mut generator);
        for (method, path, body) in [
            ("POST", &collection_in(*number), created),
            ("PUT", &item, changed),
            ("DELETE", &item, Value::Null),
        ] {
            let text = if body.is_null() {
                String::new()
            } else {
                body.to_string()
            };
            let path = format!("{path}?dryRun=All");
            let send = move |client: &Client| client.send(method, &path, JSON, text.clone());
            let (by_engine, by_server) = (send(&proxied), send(&direct));
            let own =
                (documents.iter()).filter(|it| it["metadata"]["name"] == format!("p{number}"));
            let own = Value::from_iter(own.cloned());
            let case = format!("{method} {body}\nold: {old}\n{own}\n{by_engine}\n{by_server}");
            let is_undecided = by_server.to_string().contains("cannot judge this object");
            let is_covered = !is_native || is_complete(*number);
            let fails_closed = own[0]["spec"]["failurePolicy"] != "Ignore" && is_covered;
            let may_differ = match by_engine.succeeded() {
                true => is_undecided,
                false => is_native && !fails_closed,
            };
            assert!(
                by_engine.succeeded() == by_server.succeeded() || may_differ,
                "{case}"
            );
            cases.push((send, by_engine.succeeded(), fails_closed, case));
        }
    }

    drop(proxy);
    let (mut good, mut refused, mut admitted) = (0, 0, 0);
    for (send, is_good, fails_closed, case) in &cases {
        let is_admitted = send(&direct).succeeded();
        assert!(*is_good || !is_admitted || !fails_closed, "{case}");
        good += usize::from(*is_good);
        refused += usize::from(*is_good && !is_admitted);
        admitted += usize::from(!is_good && is_admitted);
    }
    let bad = cases.len() - good;
    println!(
        "in an outage, {refused} of {good} good writes fail, and {admitted} of {bad} bad ones pass"
    );
    assert!(bad * 10 > good && refused * 10 < good && admitted * 2 < bad);
}
