//! Runs a credential plugin.

use std::io::IsTerminal;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::extension;
use crate::k8s::pointer::{items, text};

/// A cluster's extension that holds settings for the plugin.
pub(super) const EXTENSION: &str = "client.authentication.k8s.io/exec";

/// The credential as fields of a kubeconfig's user, and its expiry.
pub(super) fn run(exec: &Value, cluster: &Value) -> Result<(Value, Option<Timestamp>), String> {
    let program = text(exec, "/command");
    let failure = |cause: &str| format!("the credential plugin {program} {cause}");
    let is_interactive =
        text(exec, "/interactiveMode") != "Never" && std::io::stdin().is_terminal();
    let wants_cluster = exec.get("provideClusterInfo") == Some(&Value::Bool(true));
    let mut request = json!({"apiVersion": exec.get("apiVersion"), "kind": "ExecCredential"});
    let spec = json!({"interactive": is_interactive, "cluster": wants_cluster.then(|| cluster_info(cluster))});
    json_patch::merge(&mut request, &json!({"spec": spec}));
    let value = |entry: &Value| entry.get("value").map(argument).unwrap_or_default();
    let variables = items(exec, "/env")
        .iter()
        .map(|entry| (text(entry, "/name"), value(entry)));
    // Piped input is meant for the command that we run, not for the plugin.
    let stdin = match is_interactive {
        true => Stdio::inherit(),
        false => Stdio::null(),
    };
    let output = Command::new(program)
        .args(items(exec, "/args").iter().map(argument))
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(stdin)
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| {
            failure(format!("cannot run: {error}\n{}", text(exec, "/installHint")).trim_end())
        })?;
    if !output.status.success() {
        return Err(failure(&format!("failed ({})", output.status)));
    }
    // What it printed is never quoted: it may be a token.
    let reply = crate::k8s::documents::parse("", &output.stdout).unwrap_or_default();
    let status = |field: &str| {
        let value = reply.first()?.value.get("status")?.get(field)?.as_str();
        value.filter(|value| !value.is_empty())
    };
    if status("token").is_none() && status("clientCertificateData").is_none() {
        let cause = "printed no ExecCredential with a token or a certificate";
        return Err(failure(cause));
    }
    let expiry = status("expirationTimestamp").map(str::parse).transpose();
    let expiry = expiry.map_err(|_| failure("printed an unreadable expirationTimestamp"))?;
    let encoded = |field| status(field).map(|pem| BASE64_STANDARD.encode(pem));
    let credential = json!({
        "token": status("token"),
        "client-certificate-data": encoded("clientCertificateData"),
        "client-key-data": encoded("clientKeyData"),
    });
    // Merging drops the nulls.
    let mut user = json!({});
    json_patch::merge(&mut user, &credential);
    Ok((user, expiry))
}

fn argument(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn cluster_info(cluster: &Value) -> Value {
    let from_file = || {
        let pem = std::fs::read(text(cluster, "/certificate-authority")).ok()?;
        Some(BASE64_STANDARD.encode(pem).into())
    };
    json!({
        "server": cluster.get("server"),
        "tls-server-name": cluster.get("tls-server-name"),
        "insecure-skip-tls-verify": cluster.get("insecure-skip-tls-verify"),
        "certificate-authority-data": cluster.get("certificate-authority-data").cloned().or_else(from_file),
        "proxy-url": cluster.get("proxy-url"),
        "disable-compression": cluster.get("disable-compression"),
        "config": extension(cluster, EXTENSION),
    })
}
