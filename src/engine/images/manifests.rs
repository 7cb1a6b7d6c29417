//! Runs `validate.manifests`.

use std::io::Read;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use serde_json::{Map, Value};

use super::attestors::satisfy;
use super::{Refusal, Registry};
use crate::engine::result::Status;
use crate::engine::rule::Response;
use crate::engine::scope::Frame;
use crate::expr::glob::{self, Glob};
use crate::k8s::forecast::fill_defaults;
use crate::k8s::image::signatures::{DetachedSignature, SignatureTrust, Signed};
use crate::k8s::pointer::{items, text};
use crate::k8s::server_generated::{self, TOKEN_VOLUME};
use crate::k8s::yaml;
use crate::policy::SignedManifest;

/// The most that a message may unpack to.
const MAX_BYTES: u64 = 4 << 20;
const MAX_SIGNATURES: usize = 10;
const MAX_SHOWN: usize = 5;
const GZIP: [u8; 2] = [0x1f, 0x8b];

/// What the server, its controllers and kubectl set, by kind.
const IGNORED: [(&str, &str); 6] = [
    (
        "*",
        "status metadata.namespace metadata.uid metadata.resourceVersion metadata.generation \
         metadata.creationTimestamp metadata.deletion* metadata.managedFields metadata.selfLink \
         metadata.finalizers metadata.annotations.kubectl.kubernetes.io/last-applied-configuration",
    ),
    (
        "Deployment",
        "metadata.annotations.deployment.kubernetes.io/revision",
    ),
    (
        "DaemonSet",
        "metadata.annotations.deprecated.daemonset.template.generation",
    ),
    (
        "Namespace",
        "spec.finalizers metadata.labels.kubernetes.io/metadata.name",
    ),
    (
        "Service",
        "spec.clusterIP spec.clusterIPs spec.ipFamilies spec.ipFamilyPolicy spec.ports.*.nodePort \
         spec.healthCheckNodePort",
    ),
    ("Pod", "spec.priority spec.preemptionPolicy"),
];

pub(in crate::engine) fn verify_manifest(check: &SignedManifest, frame: &Frame) -> Response {
    match verify(check, frame) {
        Ok(()) => Response::pass(frame.run),
        Err(Refusal::Failed(cause)) => Response::new(
            Status::Fail,
            format!("manifest verification failed: {cause}"),
        ),
        Err(Refusal::Unknown(cause)) => Response::error("failed to verify the manifest", cause),
    }
}

fn verify(check: &SignedManifest, frame: &Frame) -> Result<(), Refusal> {
    let (run, object) = (frame.run, frame.run.request.object());
    let annotations = object.pointer("/metadata/annotations");
    let annotation = |name: &str| {
        annotations?
            .get(format!("{}/{name}", check.domain))?
            .as_str()
    };
    let unpacked = |name: &str| annotation(name).map(|it| unpack(it, name)).transpose();
    let absent =
        |name| Refusal::Failed(format!("the annotation {}/{name} is missing", check.domain));
    let message = unpacked("message")?.ok_or_else(|| absent("message"))?;
    let mut signatures = Vec::new();
    for index in 0..MAX_SIGNATURES {
        let suffix = if index == 0 {
            String::new()
        } else {
            format!("_{index}")
        };
        let Some(signature) = annotation(&format!("signature{suffix}")) else {
            break;
        };
        let [certificate, bundle] = ["certificate", "bundle"].map(|name| {
            let bytes = unpacked(&format!("{name}{suffix}")).ok()??;
            String::from_utf8(bytes).ok()
        });
        signatures.push((signature, certificate, bundle));
    }
    let verifier = Registry::new(run, &[]).lookups()?;
    for set in &check.attestors {
        satisfy(set, &frame.all(), &|attestor, trust| {
            let mut refusal = absent("signature");
            for (signature, certificate, bundle) in &signatures {
                let SignatureTrust::Cosign(_, trust) = trust else {
                    break;
                };
                let detached = DetachedSignature {
                    signature,
                    certificate: certificate.as_deref(),
                    bundle: bundle.as_deref(),
                    ..DetachedSignature::default()
                };
                let identity = verifier.registries().verify_blob(&message, detached, trust);
                let signed = identity.map(|identity| Signed {
                    identity,
                    ..Signed::default()
                });
                match signed.and_then(|signed| attestor.check(&signed)) {
                    Ok(()) => return Ok(()),
                    Err(cause) => {
                        refusal = Refusal::Failed(format!("no matching signatures: {cause}"))
                    }
                }
            }
            Err(refusal)
        })?;
    }
    // Only now is the message known to come from a trusted signer.
    let is_same = |signed: &&Value| {
        ["/apiVersion", "/kind", "/metadata/name"]
            .iter()
            .all(|at| text(signed, at) == text(object, at))
    };
    let documents = documents(&message).ok_or_else(|| {
        Refusal::Failed("the signed message is not YAML, or an archive of it".to_owned())
    })?;
    let ignored = ignored_fields(check, frame);
    let found = documents
        .iter()
        .filter(is_same)
        .map(|signed| differences(signed, object, &ignored));
    match found.min_by_key(Vec::len) {
        None => Err(Refusal::Failed(
            "the signed message does not hold this object".to_owned(),
        )),
        Some(paths) if paths.is_empty() => Ok(()),
        Some(mut paths) => {
            paths.truncate(MAX_SHOWN);
            Err(Refusal::Failed(format!(
                "the object differs from the signed one at {}",
                paths.join(", ")
            )))
        }
    }
}

fn gunzip(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    let length = GzDecoder::new(bytes)
        .take(MAX_BYTES + 1)
        .read_to_end(&mut plain)
        .ok()?;
    (length as u64 <= MAX_BYTES).then_some(plain)
}

fn unpack(annotation: &str, name: &str) -> Result<Vec<u8>, Refusal> {
    let bytes = BASE64_STANDARD.decode(annotation.trim()).ok();
    bytes.and_then(|it| gunzip(&it)).ok_or_else(|| {
        let limit = MAX_BYTES >> 20;
        Refusal::Failed(format!(
            "its {name} is not base64 of gzip, of at most {limit} MiB"
        ))
    })
}

fn documents(message: &[u8]) -> Option<Vec<Value>> {
    let parse = |bytes: &[u8]| yaml::parse_all(std::str::from_utf8(bytes).ok()?).ok();
    if !message.starts_with(&GZIP) {
        return Some(parse(message)?.into_iter().map(|(_, it)| it).collect());
    }
    let (archive, mut all) = (gunzip(message)?, Vec::new());
    for entry in tar::Archive::new(archive.as_slice()).entries().ok()? {
        let mut file = Vec::new();
        entry.ok()?.take(MAX_BYTES).read_to_end(&mut file).ok()?;
        all.extend(parse(&file).into_iter().flatten().map(|(_, it)| it));
    }
    Some(all)
}

fn ignored_fields(check: &SignedManifest, frame: &Frame) -> Vec<Glob> {
    let request = frame.run.request;
    let target = request.target();
    let parts = [
        &target.group,
        &target.version,
        &target.kind,
        target.object_namespace(),
        request.subject_name(),
    ];
    let is_named = |globs: &[Glob; 5]| globs.iter().zip(parts).all(|(glob, it)| glob.matches(it));
    let own = (check.ignored.iter())
        .filter(|it| it.objects.is_empty() || it.objects.iter().any(is_named));
    let built_in = IGNORED
        .iter()
        .filter(|(kind, _)| glob::matches(kind, &target.kind));
    let built_in = built_in
        .flat_map(|(_, fields)| fields.split_whitespace())
        .map(Glob::new);
    let signature = Glob::new(&format!("metadata.annotations.{}/*", check.domain));
    (own.flat_map(|it| it.fields.iter().cloned())
        .chain(built_in)
        .chain([signature]))
    .collect()
}

/// The dotted paths at which the two differ, once both have the server's defaults.
fn differences(signed: &Value, object: &Value, ignored: &[Glob]) -> Vec<String> {
    let mut found = Vec::new();
    let mut sides = [signed.clone(), object.clone()];
    server_generated::scrub(&mut sides[1], signed, None);
    for side in &mut sides {
        fill_defaults(side, None);
        drop_admitted(side);
    }
    // A manifest that names its namespace was signed for that one alone.
    let [wanted, actual] = [signed, object].map(|it| text(it, "/metadata/namespace"));
    found.extend(
        (!wanted.is_empty() && !actual.is_empty() && wanted != actual)
            .then(|| "metadata.namespace".to_owned()),
    );
    compare(&sides[0], &sides[1], "", ignored, &mut found);
    found
}

/// Removes what the server's own admission adds to a Pod, where it is exactly that.
fn drop_admitted(pod: &mut Value) {
    fn retain(holder: &mut Value, list: &str, is_added: impl Fn(&Value) -> bool) {
        if let Some(Value::Array(items)) = holder.get_mut(list) {
            items.retain(|it| !is_added(it));
        }
    }
    let is_pod = text(pod, "/kind") == "Pod";
    let Some(spec) = pod.get_mut("spec").filter(|_| is_pod) else {
        return;
    };
    let has_token = spec
        .get("automountServiceAccountToken")
        .is_none_or(|it| *it != false);
    let is_token = |it: &Value| has_token && text(it, "/name").starts_with(TOKEN_VOLUME);
    retain(spec, "volumes", |it| {
        let is_usual = |source: &Value| {
            source.as_object().is_some_and(|it| it.len() == 1)
                && (text(source, "/configMap/name") == "kube-root-ca.crt"
                    || source.get("downwardAPI").is_some()
                    || source
                        .get("serviceAccountToken")
                        .is_some_and(|it| it.get("audience").is_none()))
        };
        let sources = items(it, "/projected/sources");
        is_token(it) && !sources.is_empty() && sources.iter().all(is_usual)
    });
    retain(spec, "tolerations", |it| {
        text(it, "/effect") == "NoExecute"
            && [
                "node.kubernetes.io/not-ready",
                "node.kubernetes.io/unreachable",
            ]
            .contains(&text(it, "/key"))
    });
    for list in ["containers", "initContainers"] {
        for container in spec
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
        {
            retain(container, "volumeMounts", |it| {
                is_token(it)
                    && text(it, "/mountPath") == "/var/run/secrets/kubernetes.io/serviceaccount"
            });
        }
    }
}

/// Whether `{}` at `path` says no more than its absence. Elsewhere it may select everything.
fn may_be_empty(path: &str) -> bool {
    let plain = [
        "metadata",
        "annotations",
        "labels",
        "spec",
        "resources",
        "securityContext",
    ];
    path == "spec.podSelector"
        || path
            .rsplit('.')
            .next()
            .is_some_and(|it| plain.contains(&it))
}

/// An absent field equals an empty list.
fn compare(left: &Value, right: &Value, path: &str, ignored: &[Glob], found: &mut Vec<String>) {
    if left == right || ignored.iter().any(|it| it.matches(path)) {
        return;
    }
    let is_empty = |value: &Value| value.as_object().is_some_and(Map::is_empty);
    if (left.is_null() && is_empty(right) || is_empty(left) && right.is_null())
        && !may_be_empty(path)
    {
        return found.push(path.to_owned());
    }
    let mut child = |step: &str, left: Option<&Value>, right: Option<&Value>| {
        let [left, right] = [left, right].map(|it| it.unwrap_or(&Value::Null));
        let dot = if path.is_empty() { "" } else { "." };
        compare(left, right, &format!("{path}{dot}{step}"), ignored, found);
    };
    let length = |value: &Value| value.as_array().map_or(0, Vec::len);
    match (left, right) {
        (Value::Object(_), Value::Object(_) | Value::Null) | (Value::Null, Value::Object(_)) => {
            let keys = [left, right]
                .into_iter()
                .filter_map(Value::as_object)
                .flat_map(|it| it.keys());
            for key in std::collections::BTreeSet::from_iter(keys) {
                child(key, left.get(key), right.get(key));
            }
        }
        (Value::Array(_), Value::Array(_) | Value::Null) | (Value::Null, Value::Array(_)) => {
            for index in 0..length(left).max(length(right)) {
                child(&index.to_string(), left.get(index), right.get(index));
            }
        }
        _ => found.push(path.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_no_difference_but_an_empty_selector_is() {
        let policy = |rest: &str| {
            format!(
                "{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, spec: {{policyTypes: [Ingress], {rest}}}}}"
            )
        };
        let pod = |rest: &str| {
            format!(
                "{{apiVersion: v1, kind: Pod, spec: {{containers: [{{name: a, image: 'a:1'}}], {rest}}}}}"
            )
        };
        let token = "volumes: [{name: kube-api-access-abcde, projected: {sources: [{serviceAccountToken: {path: token}}]}}]";
        let unmounted = "automountServiceAccountToken: false";
        for (signed, object, differs) in [
            (policy(""), policy("podSelector: {}"), false),
            (policy(""), policy("ingress: [{}]"), true),
            (
                policy("ingress: [{from: [{podSelector: {}}]}]"),
                policy("ingress: [{from: [{podSelector: {}, namespaceSelector: {}}]}]"),
                true,
            ),
            (
                pod(""),
                pod(&format!("dnsPolicy: ClusterFirst, {token}")),
                false,
            ),
            (
                pod(""),
                pod("volumes: [{name: kube-api-access-abcde, hostPath: {path: /}}]"),
                true,
            ),
            (pod(unmounted), pod(&format!("{unmounted}, {token}")), true),
        ] {
            let [left, right] = [&signed, &object].map(|it| yaml::parse(it).unwrap());
            let found = differences(&left, &right, &[]);
            assert_eq!(!found.is_empty(), differs, "{object}: {found:?}");
        }
    }
}
