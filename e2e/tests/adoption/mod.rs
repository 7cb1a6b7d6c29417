//! Coming from Kyverno. Most of these need a control plane of their own: they are about all the
//! policies in a cluster.

mod background;
mod definitions;
mod first_start;
mod gitops;
mod handover;
mod preflight;
mod selector;

use serde_json::{Value, json};

use crate::support::*;

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/e2e/tests/adoption/stand-in");
/// A rule that kubegate cannot run.
const SIGNED: &str = "
- name: signed
  match: {any: [{resources: {kinds: [Pod], namespaces: ['{ns}']}}]}
  verifyImages: [{imageReferences: ['*'], attestors: [{entries: [{keys: {kms: 'awskms:///alias/ci'}}]}]}]
";

fn plane() -> Plane {
    let plane = Plane::start(&[]);
    plane.install_crds();
    plane
}

fn policy(lab: &Lab, name: &str, rules: &str) -> Value {
    with(lab.policy(rules), json!({"metadata": {"name": name}}))
}

/// An administrator's machine, with the project's manifests and a stand-in for Kyverno's chart.
fn laptop(lab: &Lab) -> Laptop {
    let laptop = Laptop::with(&lab.server.kubeconfig(&lab.plane.admin));
    crate::install::link_manifests(&laptop.home);
    std::os::unix::fs::symlink(STAND_IN, laptop.home.path("stand-in")).unwrap();
    laptop
}

/// Registers a webhook as Kyverno does at run time, outside its chart. It matches nothing.
fn register_kyverno(lab: &Lab, phase: &str, home: &str) {
    let (kind, name) = (
        format!("{phase}WebhookConfiguration"),
        format!("kyverno-resource-{}-webhook-cfg", phase.to_lowercase()),
    );
    let hook = json!({
        "name": "stand-in.kyverno.svc", "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": home, "name": "stand-in"}},
    });
    let configuration = with(
        named("admissionregistration.k8s.io/v1", &kind, &name),
        json!({"metadata": {"labels": {"webhook.kyverno.io/managed-by": "kyverno"}}, "webhooks": [hook]}),
    );
    let collection = collection(&configuration).replace("/namespaces/{ns}", "");
    lab.direct.post(&collection, &configuration).ok();
}

fn dry_run(client: &Client, object: &Value) -> Reply {
    client.post(&format!("{}?dryRun=All", collection(object)), object)
}

/// The notes of the Warning Events in `home` with this reason.
fn alarms(lab: &Lab, home: &str, reason: &str) -> Vec<String> {
    let query = format!("fieldSelector=type=Warning,reason={reason}");
    let found = (lab.direct).get(&format!("/api/v1/namespaces/{home}/events?{query}"));
    let note = |event: &Value| event["message"].as_str().unwrap().to_owned();
    let found = found.ok();
    found["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(note)
        .collect()
}

#[track_caller]
fn await_alarm(lab: &Lab, home: &str, reason: &str, part: &str) {
    eventually(&format!("there is a {reason} Event about {part}"), || {
        (alarms(lab, home, reason).iter()).any(|note| note.contains(part))
    });
}

#[track_caller]
fn await_metric(proxy: &Proxy, line: &str) {
    eventually(line, || {
        proxy.metrics().contains(&format!("\nkubegate_{line}\n"))
    });
}
