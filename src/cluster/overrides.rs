//! Values from the command line that replace the cluster's answers to lookups.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::engine::{Explainer, LookupError, Roles};
use crate::k8s::names::is_dns_label;

#[derive(Default)]
pub(crate) struct Overrides {
    pub(crate) roles: Option<Roles>,
    pub(crate) labels: Vec<NamespaceLabel>,
    /// The Namespaces among the manifests, by name. Each is used if the cluster lacks it.
    pub(crate) planned_namespaces: BTreeMap<String, Value>,
    pub(crate) explainer: Explainer,
}

impl Overrides {
    pub(super) fn namespace(
        &self,
        name: &str,
        live: Result<Arc<Value>, LookupError>,
    ) -> Result<Arc<Value>, LookupError> {
        let mut namespace = match (live, self.planned_namespaces.get(name)) {
            (Err(LookupError::NotFound(_)), Some(planned)) => planned.clone(),
            (live, _) => Arc::unwrap_or_clone(live?),
        };
        NamespaceLabel::put(&self.labels, name, &mut namespace);
        Ok(Arc::new(namespace))
    }
}

/// `[NAMESPACE:]KEY=VALUE`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NamespaceLabel {
    /// `None` for every namespace.
    namespace: Option<String>,
    key: String,
    value: String,
}

impl NamespaceLabel {
    /// Sets the `labels` that apply to this namespace, and returns whether any did. A label that
    /// names the namespace overrides one for every namespace.
    pub(crate) fn put(labels: &[Self], name: &str, namespace: &mut Value) -> bool {
        let general = labels.iter().filter(|label| label.namespace.is_none());
        let own = (labels.iter()).filter(|label| label.namespace.as_deref() == Some(name));
        let given: Value = (general.chain(own))
            .map(|label| (label.key.as_str(), label.value.as_str()))
            .collect();
        let is_labelled = given != json!({});
        if is_labelled {
            json_patch::merge(namespace, &json!({"metadata": {"labels": given}}));
        }
        is_labelled
    }
}

impl FromStr for NamespaceLabel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "expected KEY=VALUE, or NAMESPACE:KEY=VALUE";
        let (left, value) = text.trim().split_once('=').ok_or(form)?;
        let (namespace, key) = match left.split_once(':') {
            Some((namespace, key)) => (Some(namespace), key),
            None => (None, left),
        };
        let is_plain = |text: &str, more: &str| {
            (text.chars()).all(|c| c.is_ascii_alphanumeric() || more.contains(c))
        };
        if !namespace.is_none_or(is_dns_label) {
            Err(format!("{form}; that is not a namespace's name"))
        } else if key.is_empty() || !is_plain(key, "-_./") || !is_plain(value, "-_.") {
            Err(format!("{form}; a label holds letters, digits and -_."))
        } else {
            Ok(Self {
                namespace: namespace.map(str::to_owned),
                key: key.to_owned(),
                value: value.to_owned(),
            })
        }
    }
}
