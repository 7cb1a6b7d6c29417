//! What an exception for one workload matches: itself, and what its controllers make of it.
//!
//! Those are told by their owners. A name's start would also fit `api-v2`, labels are shared, and a
//! workload that was denied has no uid yet.

use serde_json::{Value, json};

use crate::k8s::pod_controllers::PodController;

/// Of a Pod's name, a controller keeps at least this much of its own.
const KEPT_PREFIX: usize = 48;
const OWNER: &str = "request.object.metadata.ownerReferences[0]";

/// The names hold no character that means something in a glob, JMESPath or CEL.
pub(super) struct Workload<'a> {
    pub(super) group: &'a str,
    pub(super) kind: &'a str,
    /// Empty for a cluster-wide object.
    pub(super) namespace: &'a str,
    pub(super) name: &'a str,
}

/// Objects of one kind that come of a workload.
pub(super) struct Dependent<'a> {
    pub(super) api_version: &'static str,
    pub(super) kind: &'static str,
    /// Empty for an orphan, whose own name is tested.
    owner: &'a str,
    /// A regular expression for what the owner's name adds to the workload's.
    suffix: &'static str,
}

impl<'a> Workload<'a> {
    fn is_controller(&self) -> bool {
        PodController::of(self.kind).is_some_and(|it| it.group == self.group)
    }

    pub(super) fn dependents(&self) -> Vec<Dependent<'a>> {
        let dependent = |api_version, kind, owner, suffix| Dependent {
            api_version,
            kind,
            owner,
            suffix,
        };
        match self.kind {
            _ if !self.is_controller() => Vec::new(),
            "Deployment" => vec![
                dependent("apps/v1", "ReplicaSet", self.kind, ""),
                dependent("v1", "Pod", "ReplicaSet", "-[4-9bcdf]{4,10}"),
                dependent("v1", "Pod", "", "-[4-9bcdf]{4,10}-[0-9a-z]{5}"),
            ],
            "CronJob" => vec![
                dependent("batch/v1", "Job", self.kind, ""),
                dependent("v1", "Pod", "Job", "-[0-9]{8}"),
            ],
            _ => vec![dependent("v1", "Pod", self.kind, "")],
        }
    }

    fn regex(&self, dependent: &Dependent) -> String {
        format!("^{}{}$", self.name.replace('.', "[.]"), dependent.suffix)
    }

    /// The `match` and `conditions` of a PolicyException of kyverno.io.
    pub(super) fn classic(&self) -> Value {
        let filter = |kinds: &[&str], name: &str| {
            let mut resources = json!({"kinds": kinds, "names": [name]});
            let namespaces = (!self.namespace.is_empty()).then_some([self.namespace]);
            json_patch::merge(&mut resources, &json!({"namespaces": namespaces}));
            json!({"resources": resources})
        };
        // A bare kind would also fit another group's of that name.
        let kind = match self.group {
            "" => format!("v1/{}", self.kind),
            group => format!("{group}/*/{}", self.kind),
        };
        let (own, dependents) = (filter(&[&kind], self.name), self.dependents());
        if dependents.is_empty() {
            return json!({"match": {"any": [own]}});
        }
        let mut kinds = Vec::from_iter(dependents.iter().map(|it| it.kind));
        kinds.dedup();
        let prefix = String::from_iter(format!("{}-", self.name).chars().take(KEPT_PREFIX));
        let equals = |key: &str, value: Value| json!({"key": format!("{{{{ {key} }}}}"), "operator": "Equals", "value": value});
        let condition = |it: &Dependent| {
            let name = match it.owner {
                "" => "request.object.metadata.name || ''".to_owned(),
                _ => format!("{OWNER}.name || ''"),
            };
            let is_named = match it.suffix {
                "" => format!("({name}) == '{}'", self.name),
                _ => format!("regex_match('{}', {name})", self.regex(it)),
            };
            let test = format!("({OWNER}.kind || '') == '{}' && {is_named}", it.owner);
            equals(&test, true.into())
        };
        let mut conditions = vec![equals("request.object.kind", self.kind.into())];
        conditions.extend(dependents.iter().map(condition));
        json!({
            "match": {"any": [own, filter(&kinds, &format!("{prefix}*"))]},
            "conditions": {"any": conditions},
        })
    }

    /// The `matchConditions` of one of policies.kyverno.io.
    pub(super) fn cel(&self, judges_deletions: bool) -> Value {
        let metadata = match judges_deletions {
            true => "(object != null ? object : oldObject).metadata",
            false => "object.metadata",
        };
        let Self {
            group,
            kind,
            name,
            namespace,
        } = self;
        let mut tests = vec![format!(
            "request.kind.group == '{group}' && request.kind.kind == '{kind}' && request.name == '{name}'"
        )];
        for it in self.dependents() {
            let (owners, regex) = (
                format!("{metadata}.?ownerReferences.orValue([])"),
                self.regex(&it),
            );
            let test = match it.owner {
                "" => format!("size({owners}) == 0 && request.name.matches('{regex}')"),
                owner => {
                    format!("{owners}.exists(o, o.kind == '{owner}' && o.name.matches('{regex}'))")
                }
            };
            tests.push(format!("request.kind.kind == '{}' && {test}", it.kind));
        }
        let place = format!("request.namespace == '{namespace}'");
        let place =
            (!namespace.is_empty()).then(|| json!({"name": "namespace", "expression": place}));
        let workload = json!({"name": "workload", "expression": tests.join(" ||\n")});
        json!({"matchConditions": Vec::from_iter(place.into_iter().chain([workload]))})
    }
}
