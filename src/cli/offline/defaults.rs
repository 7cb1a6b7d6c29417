//! Brings a manifest into the form in which the server hands it to admission, and says where a
//! cluster may add more.

use serde_json::{Value, json};

use super::{FileResource, OfflineJudge, OfflineVerdict};
use crate::admission::judge::TOKEN_VOLUME;
use crate::engine::RuleResult;
use crate::k8s::forecast::{self, Definition, UncertainFields};
use crate::k8s::pointer::{items, text};
use crate::policy::Selected;

const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The server adds only its own bookkeeping here, which a rule on these places is not after.
const UNREMARKABLE: [&str; 3] = ["metadata.annotations", "metadata.finalizers", "status"];

/// The definitions of the custom resources, by `apiVersion` and kind.
pub(crate) struct Defaults(Vec<([String; 2], Definition)>);

impl Defaults {
    /// Takes the CustomResourceDefinitions among `objects`.
    pub(crate) fn new<'o>(objects: impl Iterator<Item = &'o Value>) -> Self {
        let mut known = Vec::new();
        for definition in objects.filter(|it| text(it, "/kind") == "CustomResourceDefinition") {
            let [group, kind] = ["/spec/group", "/spec/names/kind"].map(|at| text(definition, at));
            for version in items(definition, "/spec/versions") {
                let key = [
                    format!("{group}/{}", text(version, "/name")),
                    kind.to_owned(),
                ];
                known.extend(Definition::of_version(version).map(|it| (key, it)));
            }
        }
        Self(known)
    }

    /// Returns the places that a cluster may still change.
    pub(super) fn fill(&self, object: &mut Value) -> Option<UncertainFields> {
        let key = [text(object, "/apiVersion"), text(object, "/kind")];
        let is_pod = key == ["v1", "Pod"];
        let definition = self.0.iter().find(|(own, _)| *own == key);
        let uncertain = forecast::fill_defaults(object, definition.map(|(_, it)| it));
        if let Some(spec) = object.get_mut("spec").filter(|it| is_pod && it.is_object()) {
            default_pod(spec);
            admit_pod(spec);
        }
        uncertain
    }
}

impl OfflineJudge {
    /// The fields that decided `verdict` by being unset, and that only a cluster could fill in.
    pub(crate) fn caveats(&self, resource: &FileResource, verdict: &OfflineVerdict) -> Vec<String> {
        let mut object = verdict.object.clone();
        let Some(uncertain) = self.fill_defaults(resource, &mut object) else {
            return Vec::new();
        };
        let selections = self.selections(resource);
        let rules = (selections.iter()).flat_map(|each| each.rules().iter().zip(each.footprints()));
        let mut caveats = Vec::new();
        for (Selected { policy, rule, .. }, footprint) in rules {
            let is_own = |result: &RuleResult| {
                result.policy.key() == policy.key() && result.rule == rule.name
            };
            let mut places = uncertain.unfilled(&object, &footprint.object);
            let place = places.find(|place| !UNREMARKABLE.iter().any(|it| place.starts_with(it)));
            if let Some(place) = place.filter(|_| verdict.results.iter().any(is_own)) {
                caveats.push(format!(
                    "{} reads {place}, which a {} leaves unset and the server may fill in; --cluster would tell",
                    format!("{}/{}", policy.key(), rule.name).trim_end_matches('/'),
                    resource.kind()
                ));
            }
        }
        caveats
    }
}

/// The server ends this name with five random letters.
pub(super) fn token_volume() -> String {
    format!("{TOKEN_VOLUME}xxxxx")
}

fn each_container(spec: &mut Value, mut visit: impl FnMut(&mut Value)) {
    for list in ["containers", "initContainers"] {
        let containers = spec.get_mut(list).and_then(Value::as_array_mut);
        containers.into_iter().flatten().for_each(&mut visit);
    }
}

/// Adds the members of `defaults` that `parent` lacks.
fn supply(parent: &mut Value, defaults: &Value) {
    let Value::Object(parent) = parent else {
        return;
    };
    for (name, value) in defaults.as_object().into_iter().flatten() {
        supply(parent.entry(name).or_insert_with(|| value.clone()), value);
    }
}

/// What a Pod is given and a template is not. In a forecast these places are only uncertain.
fn default_pod(spec: &mut Value) {
    supply(spec, &json!({"enableServiceLinks": true}));
    let is_on_host = spec.get("hostNetwork") == Some(&Value::Bool(true));
    each_container(spec, |container| {
        if let Some(limits) = container.pointer("/resources/limits") {
            let requests = json!({"resources": {"requests": limits}});
            supply(container, &requests);
        }
        let ports = container.get_mut("ports").and_then(Value::as_array_mut);
        for port in ports.into_iter().flatten().filter(|_| is_on_host) {
            supply(port, &json!({"hostPort": port.get("containerPort")}));
        }
    });
}

/// What the admission plugins that are on by default give a Pod. In a forecast these
/// places are only uncertain, since a cluster may be set up otherwise.
fn admit_pod(spec: &mut Value) {
    if text(spec, "/serviceAccountName").is_empty() {
        let account = json!({"serviceAccountName": "default", "serviceAccount": "default"});
        json_patch::merge(spec, &account);
    }
    for key in [
        "node.kubernetes.io/not-ready",
        "node.kubernetes.io/unreachable",
    ] {
        let toleration = json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
        let covers = |other: &Value| {
            [key, ""].contains(&text(other, "/key"))
                && ["NoExecute", ""].contains(&text(other, "/effect"))
        };
        add_unless(spec, "tolerations", toleration, covers);
    }
    if spec.get("automountServiceAccountToken") == Some(&Value::Bool(false)) {
        return;
    }
    let (name, mut is_mounted) = (token_volume(), false);
    each_container(spec, |container| {
        let mount = json!({"name": name, "mountPath": TOKEN_PATH, "readOnly": true});
        let is_token = |other: &Value| text(other, "/mountPath") == TOKEN_PATH;
        is_mounted |= add_unless(container, "volumeMounts", mount, is_token);
    });
    let sources = json!([
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}}]}},
    ]);
    let volume = json!({"name": name, "projected": {"defaultMode": 420, "sources": sources}});
    if is_mounted {
        add_unless(spec, "volumes", volume, |other| {
            text(other, "/name").starts_with(TOKEN_VOLUME)
        });
    }
}

/// Returns whether it added `item`.
fn add_unless(parent: &mut Value, list: &str, item: Value, has: impl Fn(&Value) -> bool) -> bool {
    let mut all = items(parent, &format!("/{list}")).to_vec();
    let is_missing = !all.iter().any(has);
    if let Some(fields) = parent.as_object_mut().filter(|_| is_missing) {
        all.push(item);
        fields.insert(list.to_owned(), all.into());
    }
    is_missing
}
