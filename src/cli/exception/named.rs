//! Finds the policy that `--policy` means, as far as the user's rights reach.

use std::sync::Arc;

use crate::cli::objects::{Objects, within};
use crate::controllers::coverage::Coverage;
use crate::k8s::documents::InputError;
use crate::policy::{self, Compiled, Options, Policy, PolicyKind, no_such_policy};

pub(super) enum NamedPolicy {
    Read(Arc<Policy>),
    /// Taken to be a ClusterPolicy or Policy, with this `policyName`.
    Unread(String),
}

/// Among the cluster's policies and those of `namespace`. `own` is kubegate's.
pub(super) async fn find(
    objects: &Objects,
    name: &str,
    (namespace, own): (&str, &str),
    notes: &mut Vec<String>,
) -> Result<NamedPolicy, InputError> {
    let (mut policies, mut refusal) = (Vec::new(), None);
    for kind in PolicyKind::ALL {
        let is_out_of_reach = kind.is_exception() || kind.namespaced() && namespace.is_empty();
        let served = objects.of_kind(&format!("{}/v1", kind.group()), kind.kind());
        let Some(served) = served.filter(|_| !is_out_of_reach) else {
            continue;
        };
        match objects
            .api
            .list(within(served, namespace).path(), |it| it)
            .await
        {
            Ok(found) => policies.extend(found.iter().filter_map(|it| {
                match policy::compile(it, &Options::default()) {
                    Compiled::Policy(policy) => Some(policy),
                    Compiled::Exception(_) => None,
                }
            })),
            Err(error) if error.code() == Some(403) => {
                refusal = refusal.or(Some(error.to_string()))
            }
            Err(error) => return Err(error.into()),
        }
    }
    let is_meant = |it: &&Arc<Policy>| {
        let key = it.key();
        key.is_named(name)
            || key.name == name
            || name.eq_ignore_ascii_case(&format!("{}/{}", key.kind.kind(), key.name))
    };
    match Vec::from_iter(policies.iter().filter(is_meant)).as_slice() {
        [] => {}
        [policy] => return Ok(NamedPolicy::Read(Arc::clone(policy))),
        all => {
            let names = all
                .iter()
                .map(|it| format!("{}/{}", it.key().kind.kind(), it.key()));
            let names = Vec::from_iter(names).join(" or ");
            return Err(InputError(format!(
                "several policies are named {name}; say {names}"
            )));
        }
    }
    let loaded = Coverage::read(&objects.api, own).await.ok().flatten();
    let is_loaded = loaded.is_some_and(|it| it.policies.contains(name));
    let cause =
        refusal.or(is_loaded.then(|| "it is in a file, or in another namespace".to_owned()));
    let Some(cause) = cause else {
        return Err(InputError(no_such_policy(
            name,
            policies.iter().map(|it| it.key()),
        )));
    };
    notes.push(format!(
        "cannot read the policy {name}, so it is taken to be a ClusterPolicy or Policy: {cause}"
    ));
    let kind = name
        .split_once('/')
        .filter(|(kind, _)| kind.eq_ignore_ascii_case("ClusterPolicy") || *kind == "Policy");
    Ok(NamedPolicy::Unread(
        kind.map_or(name, |(_, rest)| rest).to_owned(),
    ))
}
