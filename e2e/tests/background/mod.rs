//! Generate and mutate-existing rules. The webhook is firewalled, and every write goes around the proxy.

mod downtime;
mod ownership;
mod synchronize;

use serde_json::{Value, json};

use crate::support::*;

/// A rule on the lab's ConfigMaps that have the label `trigger: <name>`.
fn rule(name: &str, body: &str) -> String {
    let selector = json!({"matchLabels": {"trigger": name}});
    let resources = json!({"kinds": ["ConfigMap"], "namespaces": ["{ns}"], "selector": selector});
    let matches = json!({"any": [{"resources": resources}]});
    format!("- {{name: {name}, match: {matches}, {body}}}\n")
}

/// It generates the ConfigMap `<trigger>-made`.
fn generating(name: &str, fields: &str) -> String {
    let identity = "apiVersion: v1, kind: ConfigMap, namespace: '{ns}', name: '{{request.object.metadata.name}}-made'";
    rule(name, &format!("generate: {{{identity}, {fields}}}"))
}

const COLOR: &str = "data: {data: {color: '{{request.object.data.color}}'}}";

fn trigger(name: &str, rule: &str) -> Value {
    labelled(config_map(name, "red"), "trigger", rule)
}

fn at(name: &str) -> String {
    format!("{CONFIG_MAPS}/{name}")
}

fn recolor(lab: &Lab, name: &str, color: &str) {
    (lab.direct)
        .merge(&at(name), &json!({"data": {"color": color}}))
        .ok();
}

#[track_caller]
fn becomes(lab: &Lab, name: &str, color: &str) -> Value {
    let read = || lab.direct.get(&at(name)).body;
    eventually(&format!("{name} is {color}"), || {
        read()["data"]["color"] == color
    });
    read()
}

#[track_caller]
fn goes(lab: &Lab, name: &str) {
    eventually(&format!("{name} is gone"), || !lab.direct.exists(&at(name)));
}

/// Returns once every earlier write of a ConfigMap has been dealt with. It needs the rule `sync`.
#[track_caller]
fn catch_up(lab: &Lab) {
    for _ in 0..2 {
        let name = format!("barrier-{}", fastrand::u64(..));
        lab.direct.create(&trigger(&name, "sync")).ok();
        becomes(lab, &format!("{name}-made"), "red");
    }
}

/// What the policy's status says is amiss.
fn trouble(lab: &Lab, policy: &Value) -> String {
    let status = lab.direct.get(&path(policy)).ok()["status"]["conditions"].take();
    let mut all = status.as_array().into_iter().flatten();
    let found = all.find(|it| it["type"] == "Reconciled");
    found.map_or_else(String::new, |it| it["message"].to_string())
}
