//! The way to the API server: what a kubeconfig may say of it, and what may go wrong on it.

mod bastions;
mod credentials;
mod retries;

use serde_json::{Value, json};

use crate::support::*;

const EXEC: &str = "kubegate exec --policies policy.json --";
const LIST: &str = "kubectl get configmaps";

/// The kubeconfig of `user`, with merge patches to its cluster and its user.
fn amended(lab: &Lab, user: &User, cluster: Value, credentials: Value) -> Value {
    let mut kubeconfig = lab.server.kubeconfig(user);
    json_patch::merge(&mut kubeconfig["clusters"][0]["cluster"], &cluster);
    json_patch::merge(&mut kubeconfig["users"][0]["user"], &credentials);
    kubeconfig
}

fn with_cluster(lab: &Lab, user: &User, cluster: Value) -> Value {
    amended(lab, user, cluster, json!({}))
}

fn laptop(lab: &Lab, kubeconfig: &Value) -> Laptop {
    let laptop = Laptop::with(kubeconfig);
    let policy = lab.policy(NO_PINK).to_string();
    laptop.home.write("policy.json", policy);
    laptop
}
