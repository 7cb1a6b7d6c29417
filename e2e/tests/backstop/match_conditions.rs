//! With generated policies as its match conditions, the webhook still sees every write that the
//! engine denies, and few others.

use serde_json::{Value, json};

use super::differential::filled;
use super::generate::Generator;
use crate::support::*;

/// Each has a namespace of its own, so that no other policy's condition hides its own.
const POLICIES: usize = 40;
const OBJECTS: usize = 6;

#[test]
fn a_direct_write_gets_the_engines_verdict_and_seldom_calls_for_it() {
    let mut generator = Generator::seeded();
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).with_client_certificates();
    let sample = lab
        .define_widgets(&json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    lab.make_administrator(&plane.carol);
    let widgets = |number: usize| collection(&sample).replace("{ns}", &format!("g{number}"));
    let widget = |name: String, generator: &mut Generator| {
        filled(
            &with(sample.clone(), json!({"metadata": {"name": name}})),
            generator.content(),
        )
    };
    let (mut documents, mut stored) = (Vec::new(), Vec::new());
    for number in 0..POLICIES {
        let name = format!("g{number}");
        lab.direct
            .create(&labelled(
                namespace(&name),
                "parity",
                &(number % 2).to_string(),
            ))
            .ok();
        documents.extend(generator.policy(&format!("p{number}"), &name));
        for index in 0..OBJECTS {
            let object = widget(format!("w{index}"), &mut generator);
            stored.push((number, lab.direct.post(&widgets(number), &object).ok()));
        }
    }
    let all = json!({"apiVersion": "v1", "kind": "List", "items": documents});
    let proxy = lab
        .serve()
        .policy(&all)
        .set("--exception-namespace", "*")
        .start();
    eventually("the native policies stand by", || {
        proxy.metrics().contains("kubegate_backstop_active 0")
    });
    plane.await_admission();
    assert!(
        !proxy
            .log()
            .contains("refuses the webhook's match conditions")
    );

    // A certificate user's write through the proxy skips the webhook.
    let (proxied, direct) = (proxy.client(&plane.carol), lab.server.client(&plane.carol));
    let (mut allowed, mut denied, mut errors) = (0, 0, 0);
    for (number, old) in &stored {
        let name = old["metadata"]["name"].as_str().unwrap();
        let (item, version) = (
            format!("{}/{name}", widgets(*number)),
            &old["metadata"]["resourceVersion"],
        );
        let changed = with(
            widget(name.to_owned(), &mut generator),
            json!({"metadata": {"resourceVersion": version}}),
        );
        let created = widget(format!("wx{}", &name[1..]), &mut generator);
        for (method, path, body) in [
            ("POST", &widgets(*number), created),
            ("PUT", &item, changed),
            ("DELETE", &item, Value::Null),
        ] {
            let text = if body.is_null() {
                String::new()
            } else {
                body.to_string()
            };
            let send = |client: &Client| {
                client.send(method, &format!("{path}?dryRun=All"), JSON, text.clone())
            };
            let (by_engine, by_server) = (send(&proxied), send(&direct));
            let own = documents
                .iter()
                .filter(|it| it["metadata"]["name"] == format!("p{number}"));
            assert_eq!(
                by_engine.succeeded(),
                by_server.succeeded(),
                "{method} {body}\nold: {old}\n{}\n{by_engine}\n{by_server}",
                Value::from_iter(own.cloned())
            );
            allowed += usize::from(by_server.succeeded());
            denied += usize::from(!by_server.succeeded());
            // An operand of the wrong type in a CEL rule, which the engine denies too.
            errors += usize::from(
                !by_server.succeeded() && !by_server.to_string().contains("denied the request"),
            );
        }
    }
    let calls = |operation| {
        proxy.count(&format!("kubegate_requests_total{{path=\"webhook\",operation=\"{operation}\",outcome=\"allowed\""))
    };
    let needless: usize = ["CREATE", "UPDATE", "DELETE"].map(calls).iter().sum();
    println!(
        "{denied} denied, {errors} of them by an error; {needless} of {allowed} allowed writes called"
    );
    assert!(denied * 10 > allowed && errors * 10 < denied && needless * 4 < allowed);
}
