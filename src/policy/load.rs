//! Compiles the policies among the documents of a user's files.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use super::diagnostic::closest;
use super::reader::Source;
use super::{Compiled, Options, PolicyKind, compile_from};
use crate::k8s::documents::{Document, InputError};

/// Kinds of kyverno.io that hold rules and that we do not read. Passing over one would be silent.
pub(crate) const CLEANUP_KINDS: [&str; 2] = ["CleanupPolicy", "ClusterCleanupPolicy"];

/// Every problem found, one a line, each with its file and line.
#[derive(Debug)]
pub(crate) struct LoadError {
    problems: Vec<String>,
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problems.join("\n"))
    }
}

impl std::error::Error for LoadError {}

impl From<LoadError> for InputError {
    fn from(error: LoadError) -> Self {
        Self(error.to_string())
    }
}

/// Compiles the policies and exceptions, passing over documents of other kinds.
pub(crate) fn compile_documents(
    documents: &[Document],
    options: &Options,
) -> Result<Vec<Compiled>, LoadError> {
    let (mut compiled, mut problems, mut origins) = (Vec::new(), Vec::new(), BTreeMap::new());
    for Document { value, origin } in documents {
        if PolicyKind::of(value).is_none() {
            problems.extend(near_miss(value).map(|cause| format!("{origin}: {cause}")));
            continue;
        }
        let document = compile_from(value, options, Source::File);
        problems.extend(
            document
                .problems()
                .iter()
                .map(|problem| format!("{origin}: {problem}")),
        );
        let key = document.key();
        if let Some(first) = origins.insert(key.clone(), origin) {
            let kind = key.kind.kind();
            problems.push(format!(
                "{origin}: {kind} {key} is also defined at {first}; rename or remove one"
            ));
        }
        compiled.push(document);
    }
    if problems.is_empty() {
        Ok(compiled)
    } else {
        Err(LoadError { problems })
    }
}

/// What is wrong with a document that is meant as a policy but is not one that we compile.
fn near_miss(document: &Value) -> Option<String> {
    let text = |pointer| {
        document
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
    };
    let (api_version, kind, name) = (text("/apiVersion"), text("/kind"), text("/metadata/name"));
    let group = api_version.split('/').next().unwrap_or_default();
    let has_rules = document.pointer("/spec/rules/0/match").is_some();
    let home = PolicyKind::ALL
        .into_iter()
        .find(|known| known.kind() == kind);
    let version = if kind == "PolicyException" {
        "v2"
    } else {
        "v1"
    };
    let of_group = PolicyKind::ALL
        .into_iter()
        .filter(|known| known.group() == group);
    let kinds_of_group: Vec<&str> = of_group.map(PolicyKind::kind).collect();
    Some(match home.map(PolicyKind::group) {
        _ if CLEANUP_KINDS.contains(&kind) && matches!(group, "kyverno.io" | "") => format!(
            "{kind} {name}: kubegate cannot run {kind} of kyverno.io; remove it, or leave it to Kyverno"
        ),
        Some(home) if api_version.is_empty() => {
            format!("{kind} {name} has no apiVersion; add `apiVersion: {home}/{version}`")
        }
        Some(home) if closest(group, &[home]).is_some() || has_rules && !group.contains('.') => {
            format!(
                "{kind} {name} has apiVersion `{api_version}`; did you mean `{home}/{version}`?"
            )
        }
        _ if kind.is_empty() && has_rules => {
            format!("policy {name} has no kind; add `kind: ClusterPolicy`")
        }
        _ => format!(
            "unknown kind `{kind}`; did you mean `{}`?",
            closest(kind, &kinds_of_group)?
        ),
    })
}
