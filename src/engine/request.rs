//! The admission request that rules are run on.

use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use super::images;
use crate::expr::EvalError;
use crate::k8s::attributes::{Gvk, Operation, Target, UserInfo};
use crate::k8s::credential;
use crate::k8s::member::member;
use crate::k8s::pod_controllers::pod_path;
use crate::k8s::pointer::text;

pub(crate) struct RequestParts {
    pub(crate) uid: String,
    pub(crate) target: Target,
    pub(crate) name: String,
    /// The kind of `object`, which for a subresource may not be the target's.
    pub(crate) object_kind: Gvk,
    /// `None` in scans.
    pub(crate) user: Option<UserInfo>,
    pub(crate) object: Value,
    pub(crate) old_object: Value,
    pub(crate) options: Value,
    pub(crate) dry_run: bool,
}

impl RequestParts {
    /// A request that nobody sent, for an object of the target's own kind.
    pub(crate) fn of(target: Target, object: Value) -> Self {
        Self {
            uid: String::new(),
            name: text(&object, "/metadata/name").to_owned(),
            object_kind: Gvk {
                group: target.group.clone(),
                version: target.version.clone(),
                kind: target.kind.clone(),
            },
            target,
            user: None,
            object,
            old_object: Value::Null,
            options: Value::Null,
            dry_run: false,
        }
    }
}

pub(crate) struct Request {
    target: Target,
    user: Option<UserInfo>,
    /// In the shape of an AdmissionRequest, so that the variable `request` is a borrow.
    value: Value,
    hides_old_object: bool,
    is_pass: bool,
    service_account_name: Value,
    service_account_namespace: Value,
    images: OnceLock<Result<Option<Value>, EvalError>>,
    deletion_view: OnceLock<Value>,
}

impl Request {
    pub(crate) fn new(parts: RequestParts) -> Self {
        let RequestParts { target, user, .. } = parts;
        let Gvk {
            group,
            version,
            kind,
        } = parts.object_kind;
        let kind = texts([("group", group), ("kind", kind), ("version", version)]);
        let resource = texts([
            ("group", target.group.clone()),
            ("resource", target.resource.clone()),
            ("version", target.version.clone()),
        ]);
        let unless_empty = |text: String| (!text.is_empty()).then(|| text.into());
        let subresource = unless_empty(target.subresource.clone());
        let user_info = user.as_ref().map_or_else(|| json!({}), |user| json!(user));
        // In key order, which leaves the map nothing to sort.
        let fields = [
            ("dryRun", Some(parts.dry_run.into())),
            ("kind", Some(kind.clone())),
            ("name", unless_empty(parts.name)),
            ("namespace", unless_empty(target.namespace.clone())),
            ("object", Some(parts.object)),
            ("oldObject", Some(parts.old_object)),
            ("operation", Some(target.operation.as_str().into())),
            ("options", Some(parts.options)),
            ("requestKind", Some(kind)),
            ("requestResource", Some(resource.clone())),
            ("requestSubResource", subresource.clone()),
            ("resource", Some(resource)),
            ("subResource", subresource),
            ("uid", Some(parts.uid.into())),
            ("userInfo", Some(user_info)),
        ];
        let mut present = Vec::with_capacity(fields.len());
        for (key, field) in fields {
            present.extend(field.map(|field| (key.to_owned(), field)));
        }
        let value = Map::from_iter(present).into();
        Self::assemble(target, user, value)
    }

    fn assemble(target: Target, user: Option<UserInfo>, value: Value) -> Self {
        let account = user.as_ref().and_then(UserInfo::service_account);
        let (namespace, name) = account.unwrap_or_default();
        Self {
            service_account_name: name.into(),
            service_account_namespace: namespace.into(),
            target,
            user,
            value,
            hides_old_object: false,
            is_pass: false,
            images: OnceLock::new(),
            deletion_view: OnceLock::new(),
        }
    }

    pub(crate) fn target(&self) -> &Target {
        &self.target
    }

    pub(crate) fn name(&self) -> &str {
        self.field("name").as_str().unwrap_or_default()
    }

    pub(crate) fn user(&self) -> Option<&UserInfo> {
        self.user.as_ref()
    }

    pub(crate) fn object(&self) -> &Value {
        self.field("object")
    }

    pub(crate) fn old_object(&self) -> &Value {
        self.field("oldObject")
    }

    /// Whether the old object holds only a name, because the stored one may not be read.
    pub(crate) fn hides_old_object(&self) -> bool {
        self.hides_old_object
    }

    pub(crate) fn hide_old_object(&mut self) {
        self.hides_old_object = true;
    }

    /// The objects were converted from the `version` that the writer used.
    pub(crate) fn note_conversion_from(&mut self, version: &str) {
        let has_own_kind = self.object_kind() == self.target.kind;
        let kind = has_own_kind.then_some("/requestKind/version");
        for pointer in kind.into_iter().chain(["/requestResource/version"]) {
            if let Some(named) = self.value.pointer_mut(pointer) {
                *named = version.into();
            }
        }
    }

    /// Makes this a pass over a stored object, for which `request.operation` is empty, as is
    /// `request.namespace` for a Namespace. CEL policies see no difference.
    #[expect(
        clippy::wrong_self_convention,
        reason = "it says what the request poses as"
    )]
    pub(crate) fn as_pass(mut self) -> Self {
        self.is_pass = true;
        self
    }

    pub(crate) fn is_pass(&self) -> bool {
        self.is_pass
    }

    pub(crate) fn options(&self) -> &Value {
        self.field("options")
    }

    pub(crate) fn dry_run(&self) -> bool {
        self.field("dryRun") == true
    }

    pub(crate) fn set_object(&mut self, object: Value) {
        self.replace_object(object);
    }

    pub(crate) fn into_object(mut self) -> Value {
        self.replace_object(Value::Null)
    }

    pub(super) fn replace_object(&mut self, object: Value) -> Value {
        self.images.take();
        self.deletion_view.take();
        let slot = self.value.get_mut("object");
        slot.map(|slot| std::mem::replace(slot, object))
            .unwrap_or_default()
    }

    fn field(&self, key: &str) -> &Value {
        let fields = self.value.as_object();
        (fields.and_then(|fields| member(fields, key))).unwrap_or(&Value::Null)
    }

    pub(super) fn is_deletion(&self) -> bool {
        self.target.operation == Operation::Delete
    }

    /// The object that `match` looks at.
    pub(super) fn subject(&self) -> &Value {
        if self.is_deletion() || self.object().is_null() {
            self.old_object()
        } else {
            self.object()
        }
    }

    /// The subject's own name, or else the prefix from which one will be generated.
    pub(super) fn subject_name(&self) -> &str {
        let metadata = self.subject().get("metadata");
        let text = |key| metadata?.get(key)?.as_str().filter(|text| !text.is_empty());
        text("name")
            .or_else(|| text("generateName"))
            .unwrap_or_default()
    }

    pub(super) fn object_kind(&self) -> &str {
        let kind = self.field("kind").get("kind");
        kind.and_then(Value::as_str).unwrap_or_default()
    }

    pub(super) fn holds_credential(&self) -> bool {
        credential::in_kind(self.object_kind())
            || credential::in_resource(&self.target.resource, &self.target.subresource)
    }

    /// The variable `request`.
    pub(super) fn as_value(&self) -> &Value {
        &self.value
    }

    /// `request` as `{{ }}` sees it in a deletion, where `object` stands for the old object.
    pub(super) fn deletion_view(&self) -> &Value {
        self.deletion_view
            .get_or_init(|| with_field(&self.value, "object", self.old_object().clone()))
    }

    pub(super) fn service_account_name(&self) -> &Value {
        &self.service_account_name
    }

    pub(super) fn service_account_namespace(&self) -> &Value {
        &self.service_account_namespace
    }

    /// The variable `images` for a Pod or a built-in controller.
    pub(super) fn images(&self) -> Result<Option<&Value>, EvalError> {
        let extract = || match pod_path(self.object_kind()) {
            Some(path) => images::variable(images::of_pod(self.object(), path)),
            None => Ok(None),
        };
        let images = self.images.get_or_init(extract).as_ref();
        images.map(Option::as_ref).map_err(Clone::clone)
    }

    /// A request that creates the old object, to learn whether it already broke a rule.
    pub(super) fn replay(&self) -> Self {
        let target = Target {
            subresource: String::new(),
            operation: Operation::Create,
            ..self.target.clone()
        };
        let mut value = with_field(&self.value, "object", self.old_object().clone());
        if let Some(fields) = value.as_object_mut() {
            fields.insert("oldObject".to_owned(), Value::Null);
            fields.insert("operation".to_owned(), Operation::Create.as_str().into());
        }
        Self::assemble(target, self.user.clone(), value)
    }
}

fn texts(fields: [(&str, String); 3]) -> Value {
    let mut map = Map::new();
    for (key, text) in fields {
        map.insert(key.to_owned(), text.into());
    }
    map.into()
}

/// A copy of `map` in which `key` has a new value.
pub(super) fn with_field(map: &Value, key: &str, value: Value) -> Value {
    let fields = map.as_object().into_iter().flatten();
    let others = fields.filter(|(name, _)| *name != key);
    let others = others.map(|(name, field)| (name.clone(), field.clone()));
    others.chain([(key.to_owned(), value)]).collect()
}
