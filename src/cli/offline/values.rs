//! Values files and user info files: what a request would carry, and what lookups would find.

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;

use serde_json::{Map, Value, json};

use super::FileResource;
use super::fields::{Fields, one_document};
use crate::cluster::overrides::NamespaceLabel;
use crate::engine::Roles;
use crate::k8s::attributes::{Operation, Target, UserInfo};
use crate::k8s::documents::InputError;
use crate::k8s::patch::merge::deep_merge;
use crate::policy::{Key, names_rule};

const MAX_PATH_LENGTH: usize = 64;
const API_RESOURCE_FIELDS: [&str; 10] = [
    "name",
    "kind",
    "group",
    "version",
    "singularName",
    "namespaced",
    "verbs",
    "shortNames",
    "categories",
    "storageVersionHash",
];

/// Variables by where they apply. The narrower outranks the wider: rule, resource, global.
#[derive(Default)]
pub(crate) struct Values {
    global: Vec<Assignment>,
    by_resource: Vec<ScopedValues>,
    by_rule: Vec<ScopedValues>,
    pub(super) namespaces: BTreeMap<String, Value>,
    /// They outrank those of `namespaces`.
    pub(crate) namespace_labels: Vec<NamespaceLabel>,
    subresources: Vec<Subresource>,
}

/// A value for a dotted name, such as `request.object.metadata.labels."a.b/c"`.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    path: Vec<String>,
    value: Value,
}

/// The values for one resource or rule of a policy.
struct ScopedValues {
    policy: String,
    name: String,
    values: Vec<Assignment>,
    /// By the index of the `foreach` element.
    elements: Vec<Vec<Assignment>>,
}

/// Says that objects of `kind` are sent to a subresource of another kind.
struct Subresource {
    kind: String,
    group: String,
    version: String,
    parent: Target,
}

impl Values {
    pub(super) const FIELDS: [&str; 5] = [
        "globalValues",
        "policies",
        "namespaceSelector",
        "namespaces",
        "subresources",
    ];

    pub(crate) fn read(path: &Path) -> Result<Self, InputError> {
        Self::from_fields(&Fields::root(&one_document(path)?, &Self::FIELDS)?)
    }

    pub(super) fn from_fields(fields: &Fields<'_>) -> Result<Self, InputError> {
        let mut values = Self {
            global: assignments(fields, "globalValues")?,
            ..Self::default()
        };
        for policy in fields.children("policies", &["name", "resources", "rules"])? {
            let name = policy.required_text("name")?;
            for resource in policy.children("resources", &["name", "values"])? {
                values
                    .by_resource
                    .push(ScopedValues::read(&name, &resource)?);
            }
            for rule in policy.children("rules", &["name", "values", "foreachValues"])? {
                values.by_rule.push(ScopedValues::read(&name, &rule)?);
            }
        }
        for namespace in fields.children("namespaceSelector", &["name", "labels"])? {
            let labels = namespace.entries("labels")?.into_iter();
            let labels = labels.map(|(key, value)| Ok((key, namespace.scalar("labels", value)?)));
            let name = namespace.required_text("name")?;
            let object = namespace_object(&name, labels.collect::<Result<_, InputError>>()?);
            values.namespaces.insert(name, object);
        }
        for namespace in fields.list("namespaces")? {
            let name = namespace.pointer("/metadata/name").and_then(Value::as_str);
            let name =
                name.ok_or_else(|| fields.error("namespaces", "each needs a metadata.name"))?;
            values.namespaces.insert(name.to_owned(), namespace.clone());
        }
        for entry in fields.children("subresources", &["subresource", "parentResource"])? {
            values.subresources.push(Subresource::read(&entry)?);
        }
        Ok(values)
    }

    /// Adds global values that outrank those of the file.
    pub(crate) fn set(&mut self, assignments: Vec<Assignment>) {
        self.global.extend(assignments);
    }

    /// The variables of one policy on one resource, as a map.
    pub(super) fn for_resource(&self, policy: &Key, resource: &FileResource) -> Value {
        let qualified = format!("{}/{}", resource.namespace(), resource.name());
        let scoped = self.by_resource.iter().filter(|scoped| {
            names_policy(&scoped.policy, policy)
                && (scoped.name == resource.name() || scoped.name == qualified)
        });
        let scoped = scoped.flat_map(|scoped| &scoped.values);
        assigned(json!({}), self.global.iter().chain(scoped))
    }

    /// `wider` with one rule's variables laid over it, then those of each `foreach` element.
    pub(super) fn for_rule(&self, policy: &Key, rule: &str, wider: &Value) -> (Value, Vec<Value>) {
        let scoped = self
            .by_rule
            .iter()
            .filter(|it| names_policy(&it.policy, policy) && names_rule(&it.name, rule));
        let own = assigned(wider.clone(), scoped.clone().flat_map(|it| &it.values));
        let elements = scoped.flat_map(|it| &it.elements);
        let elements = Vec::from_iter(elements.map(|it| assigned(own.clone(), it.iter())));
        (own, elements)
    }

    /// Where a write of `resource` would go.
    pub(super) fn target(&self, resource: &FileResource, operation: Operation) -> Target {
        let (group, version) = resource.group_version();
        let namespace = resource.namespace().to_owned();
        let subresource = self.subresources.iter().find(|entry| {
            entry.kind == resource.kind() && entry.group == group && entry.version == version
        });
        match subresource {
            Some(entry) => Target {
                namespace,
                operation,
                ..entry.parent.clone()
            },
            None => Target {
                group: group.to_owned(),
                version: version.to_owned(),
                kind: resource.kind().to_owned(),
                resource: resource.plural(),
                subresource: String::new(),
                namespace,
                operation,
            },
        }
    }
}

/// Whether `written` is the policy's name, alone or as `namespace/name`.
pub(super) fn names_policy(written: &str, policy: &Key) -> bool {
    match written.split_once('/') {
        Some((namespace, name)) => {
            name == policy.name && policy.namespace.as_ref().is_none_or(|own| own == namespace)
        }
        None => written == policy.name,
    }
}

pub(super) fn namespace_object(name: &str, labels: BTreeMap<&String, String>) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

fn assigned<'a>(mut variables: Value, assignments: impl Iterator<Item = &'a Assignment>) -> Value {
    for Assignment { path, value } in assignments {
        let nested = path.iter().rfold(value.clone(), |inner, key| {
            Map::from_iter([(key.clone(), inner)]).into()
        });
        deep_merge(&mut variables, &nested);
    }
    variables
}

fn assignments(fields: &Fields<'_>, name: &str) -> Result<Vec<Assignment>, InputError> {
    let read = |(key, value): (&String, &Value)| Assignment::new(key, value.clone());
    let all: Result<_, _> = fields.entries(name)?.into_iter().map(read).collect();
    all.map_err(|cause| fields.error(name, cause))
}

impl Assignment {
    fn new(name: &str, value: Value) -> Result<Self, String> {
        let mut quoted = false;
        let steps = name.split(|character| {
            quoted ^= character == '"';
            character == '.' && !quoted
        });
        let path = Vec::from_iter(steps.map(|step| step.trim_matches('"').to_owned()));
        if quoted || path.len() > MAX_PATH_LENGTH || path.iter().any(String::is_empty) {
            return Err(format!(
                "`{name}` is not a variable name, such as request.namespace"
            ));
        }
        let assignment = Self { path, value };
        let variables = assigned(json!({}), [&assignment].into_iter());
        match variables.pointer("/request/operation") {
            Some(written)
                if written != "" && written.as_str().and_then(Operation::parse).is_none() =>
            {
                Err("request.operation must be CREATE, UPDATE, DELETE or CONNECT".to_owned())
            }
            _ => Ok(assignment),
        }
    }
}

/// `name=value`, whose value is a string.
impl FromStr for Assignment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
        Self::new(name.trim(), value.into())
    }
}

impl ScopedValues {
    fn read(policy: &str, fields: &Fields<'_>) -> Result<Self, InputError> {
        let mut elements: Vec<Vec<Assignment>> = Vec::new();
        for list in assignments(fields, "foreachValues")? {
            let Value::Array(items) = list.value else {
                let problem = "each variable needs a list, with a value for each element";
                return Err(fields.error("foreachValues", problem));
            };
            elements.resize(elements.len().max(items.len()), Vec::new());
            for (element, value) in elements.iter_mut().zip(items) {
                element.push(Assignment {
                    path: list.path.clone(),
                    value,
                });
            }
        }
        Ok(Self {
            policy: policy.to_owned(),
            name: fields.required_text("name")?,
            values: assignments(fields, "values")?,
            elements,
        })
    }
}

impl Subresource {
    fn read(fields: &Fields<'_>) -> Result<Self, InputError> {
        let own = fields.required_child("subresource", &API_RESOURCE_FIELDS)?;
        let parent = fields.required_child("parentResource", &API_RESOURCE_FIELDS)?;
        let name = own.required_text("name")?;
        let (resource, subresource) = name
            .split_once('/')
            .ok_or_else(|| own.error("name", "expected a name such as deployments/scale"))?;
        Ok(Self {
            kind: own.required_text("kind")?,
            group: own.text("group")?,
            version: own.required_text("version")?,
            parent: Target {
                group: parent.text("group")?,
                version: parent.required_text("version")?,
                kind: parent.required_text("kind")?,
                resource: resource.to_owned(),
                subresource: subresource.to_owned(),
                namespace: String::new(),
                operation: Operation::Create,
            },
        })
    }
}

/// Who sends the requests.
#[derive(Default)]
pub(crate) struct User {
    pub(crate) info: UserInfo,
    pub(crate) roles: Roles,
}

impl User {
    pub(crate) fn read(path: &Path) -> Result<Self, InputError> {
        let document = one_document(path)?;
        let fields = Fields::root(&document, &["userInfo", "roles", "clusterRoles"])?;
        let mut info = UserInfo::default();
        if let Some(user) = fields.child("userInfo", &["username", "uid", "groups", "extra"])? {
            let extra = user.get("extra").cloned().map(serde_json::from_value);
            let invalid = |_| user.error("extra", "expected a map of lists of strings");
            info = UserInfo {
                username: user.text("username")?,
                uid: user.text("uid")?,
                groups: user.texts("groups")?,
                extra: extra.transpose().map_err(invalid)?.unwrap_or_default(),
            };
        }
        let roles = Roles {
            roles: fields.texts("roles")?,
            cluster_roles: fields.texts("clusterRoles")?,
        };
        Ok(Self { info, roles })
    }
}
