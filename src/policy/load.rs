//! Compiles the policies among the documents of a user's files.

use std::collections::BTreeMap;

use serde_json::Value;

use super::diagnostic::closest;
use super::reader::LoadedFrom;
use super::{Compiled, GlobalEntry, Options, PolicyKind, compile_from};
use crate::k8s::documents::{Document, InputError};
use crate::k8s::pointer::text;

/// Compiles the policies and exceptions, passing over documents of other kinds. The error has
/// every problem, one a line, each with its file and line.
pub(crate) fn compile_documents(
    documents: &[Document],
    options: &Options,
) -> Result<Vec<Compiled>, InputError> {
    let (mut compiled, mut problems, mut origins) = (Vec::new(), Vec::new(), BTreeMap::new());
    for Document { value, origin } in documents {
        if PolicyKind::of(value).is_none() {
            problems.extend(near_miss(value).map(|cause| format!("{origin}: {cause}")));
            continue;
        }
        let document = compile_from(value, options, LoadedFrom::File);
        let located = |problem| format!("{origin}: {problem}");
        problems.extend(document.problems().iter().map(located));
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
        Err(InputError(problems.join("\n")))
    }
}

/// For `--policies`, beside which entries are read from the cluster alone.
pub(crate) fn refuse_global_entries(documents: &[Document]) -> Result<(), InputError> {
    match documents
        .iter()
        .find(|it| GlobalEntry::is_kind_of(&it.value))
    {
        Some(Document { origin, .. }) => Err(InputError(format!(
            "{origin}: a GlobalContextEntry is not loaded from a file; apply it to the cluster, and remove it here"
        ))),
        None => Ok(()),
    }
}

/// What is wrong with a document that is meant as a policy but is not one that we compile.
fn near_miss(document: &Value) -> Option<String> {
    let (api_version, kind) = (text(document, "/apiVersion"), text(document, "/kind"));
    let name = text(document, "/metadata/name");
    let group = api_version.split('/').next().unwrap_or_default();
    let has_rules = document.pointer("/spec/rules/0/match").is_some();
    let home = PolicyKind::ALL.into_iter().find(|it| it.kind() == kind);
    let version = if kind == "PolicyException" || kind.ends_with("CleanupPolicy") {
        "v2"
    } else {
        "v1"
    };
    let of_group = PolicyKind::ALL.into_iter().filter(|it| it.group() == group);
    let kinds_of_group: Vec<&str> = of_group.map(PolicyKind::kind).collect();
    Some(match home.map(PolicyKind::group) {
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
