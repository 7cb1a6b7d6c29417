//! The chart, installed as far as it can be where no Pod runs.

use std::process::Command;

use serde_json::{Value, json};

use super::{APPLY, Lab, Output, User, collection, eventually};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/chart");
/// Each process of a test needs addresses of its own.
const ADDRESS_FLAGS: [&str; 5] = [
    "--namespace=",
    "--listen=",
    "--admin-listen=",
    "--webhook-listen=",
    "--webhook-service=",
];

/// What the chart gives its Pods.
pub(super) struct Release {
    pub(super) account: User,
    /// Those of `serve`, less its namespace and addresses.
    pub(super) flags: Vec<String>,
}

/// Stores the chart's RBAC for the namespace `home`. `values` are merged into its defaults.
pub(super) fn install(lab: &Lab<'_>, home: &str, values: &Value) -> Release {
    let values = lab.files.write("values.json", values.to_string());
    let rendered = Output::of(
        Command::new("helm")
            .args(["template", "kubegate", CHART, "--namespace", home])
            .args(["--values", &values]),
    );
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered.standard_output()).unwrap();
    let grants = objects.iter().filter(|object| {
        object["kind"] == "ServiceAccount" || object["apiVersion"] == "rbac.authorization.k8s.io/v1"
    });
    for object in grants {
        let (within, name) = (collection(object), &object["metadata"]["name"]);
        let target = format!(
            "{}/{}?fieldManager=helm&force=true",
            within.replace("{ns}", home),
            name.as_str().unwrap()
        );
        (lab.direct.send("PATCH", &target, APPLY, object.to_string())).ok();
    }
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment");
    let pod = &deployment.unwrap()["spec"]["template"]["spec"];
    let account = lab.token_of(home, pod["serviceAccountName"].as_str().unwrap());
    await_rights(lab, &account, home);
    let arguments = pod["containers"][0]["args"].as_array().unwrap().iter();
    let flags = (arguments.skip(1).map(|flag| flag.as_str().unwrap()))
        .filter(|flag| !ADDRESS_FLAGS.iter().any(|name| flag.starts_with(name)))
        .map(str::to_owned)
        .collect();
    Release { account, flags }
}

/// One right from each of the chart's bindings.
fn await_rights(lab: &Lab<'_>, account: &User, home: &str) {
    let client = lab.server.client(account);
    for attributes in [
        json!({"verb": "list", "resource": "nodes"}),
        json!({"verb": "list", "resource": "pods"}),
        json!({"verb": "create", "group": "coordination.k8s.io", "resource": "leases", "namespace": home}),
    ] {
        let review = json!({"spec": {"resourceAttributes": attributes}});
        let reviews = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
        eventually("the chart's rights are in force", || {
            client.post(reviews, &review).body["status"]["allowed"] == true
        });
    }
}
