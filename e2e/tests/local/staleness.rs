//! What a local decision knows of the server does not outlast its truth.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use super::{LOCAL, await_local, count, dry_run, previewed};
use crate::support::*;

/// Both slow faults run at once, each on a proxy of its own.
#[test]
fn changes_that_no_watch_reports_in_time_bring_previews_back() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).proxy_only();
    a_slow_body_meets_the_current_definition(&lab);

    let relay = Relay::to(lab.server.port);
    let rules = format!(
        "{NO_PINK}{}  context: [{{name: flags, configMap: {{name: flags, namespace: {}}}}}]\n",
        deny_when("closed", "{kinds: [Secret]}", "flags.data.color == 'red'"),
        lab.namespace
    );
    lab.direct.create(&config_map("flags", "green")).ok();
    let cut_off = lab.serve().rules(&rules).through(relay.port).start();
    let unaware = lab.serve().rules(NO_PINK).start();
    let clients = [&cut_off, &unaware].map(|proxy| proxy.client(&plane.tom));
    let secret = named("v1", "Secret", "s");
    dry_run(&clients[0], &secret).ok();
    await_local(&cut_off, &clients[0]);
    await_local(&unaware, &clients[1]);
    dry_run(&clients[0], &secret).ok();

    relay.forget();
    lab.direct.put(&config_map("flags", "red")).ok();
    // Like an upgrade of one replica, this changes discovery and touches no webhook.
    lab.direct.create(&vendor_definition()).ok();
    eventually("the silent watch is given up", || {
        dry_run(&clients[0], &secret)
            .to_string()
            .contains("closed: ")
            && dry_run(&clients[0], &config_map("c", "blue")).succeeded()
    });
    eventually("the vendor's server is noticed", || {
        dry_run(&clients[1], &config_map("c", "blue")).ok();
        previewed(&unaware, "mutator") > 0
    });
}

fn vendor_definition() -> Value {
    let definition = named(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "things.security.openshift.io",
    );
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    with(
        definition,
        json!({"spec": {
            "group": "security.openshift.io", "scope": "Cluster", "names": {"kind": "Thing", "plural": "things"}, "versions": [version],
        }}),
    )
}

fn a_slow_body_meets_the_current_definition(lab: &Lab<'_>) {
    let schema = json!({"type": "object", "properties": {"public": {"type": "boolean"}}});
    let widget = with(lab.define_widgets(&schema), json!({"spec": {}}));
    let rules = deny_when(
        "private",
        "{kinds: [Widget]}",
        "request.object.spec.public || `false`",
    );
    let (proxy, admin) = (lab.serve().rules(&rules).start(), &lab.plane.tom);
    lab.make_administrator(admin);
    let decides_locally = |is_allowed: bool| {
        let before = count(&proxy, LOCAL);
        let reply = dry_run(&proxy.client(admin), &widget);
        reply.succeeded() == is_allowed && count(&proxy, LOCAL) > before
    };
    eventually("widgets are decided locally", || decides_locally(true));

    let body = widget.to_string();
    let mut slow = proxy.begin_post(admin, &collection(&widget), body.len());
    assert!(decides_locally(true));
    let definition = format!(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.{}.example",
        lab.namespace
    );
    let default = json!([{
        "op": "add", "value": true,
        "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/public/default",
    }]);
    lab.direct
        .send(
            "PATCH",
            &definition,
            "application/json-patch+json",
            default.to_string(),
        )
        .ok();
    eventually("the new default is known", || decides_locally(false));
    slow.write_all(body.as_bytes()).unwrap();
    slow.flush().unwrap();
    let status = BufReader::new(slow).lines().next().unwrap().unwrap();
    assert_eq!(status, "HTTP/1.1 403 Forbidden");
    assert!(!lab.direct.exists(&path(&widget)));
}
