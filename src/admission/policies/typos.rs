//! Looks for a policy's typos among a cluster's kinds and schemas.

use std::time::Duration;

use serde_json::Value;

use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::cluster::catalog::{self, ApiResource};
use crate::k8s::attributes::Gvk;
use crate::k8s::built_in;
use crate::k8s::collection::Collection;
use crate::k8s::openapi::Schema;
use crate::policy::typos::{self, KnownKind, KnownKinds};
use crate::policy::{Compiled, Diagnostic};

/// A write waits for this, and the API server for our webhook.
const DEADLINE: Duration = Duration::from_secs(3);
/// The fields of further kinds are not checked.
const MAX_SCHEMAS: usize = 32;

/// The warnings for `document`, which compiles to `compiled`.
pub(crate) async fn typos(cluster: &Cluster, document: &Value, compiled: &Compiled) -> Vec<String> {
    let find = async |served: &[ApiResource], trusts_table| {
        let known = known_kinds(cluster, served, compiled, trusts_table).await;
        typos::find(document, compiled, &known)
    };
    // Most policies have none, and cost no request. What seems one is confirmed with the server,
    // which may be newer than our table, or have just gained a definition.
    let confirmed = async {
        Ok::<Vec<Diagnostic>, ApiError>(
            match find(&cluster.catalog.get().await?.served, true).await {
                none if none.is_empty() => none,
                _ => find(&catalog::fetch(&cluster.api).await?, false).await,
            },
        )
    };
    let cause = match tokio::time::timeout(DEADLINE, confirmed).await {
        Ok(Ok(found)) => return found.iter().map(ToString::to_string).collect(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("the API server's schemas did not come within {DEADLINE:?}"),
    };
    vec![format!(
        "{} is not checked for typos: {cause}",
        compiled.key()
    )]
}

async fn known_kinds(
    cluster: &Cluster,
    served: &[ApiResource],
    compiled: &Compiled,
    trusts_table: bool,
) -> KnownKinds {
    let rules = match compiled {
        Compiled::Policy(policy) => policy.rules(),
        Compiled::Exception(_) => &[],
    };
    let written = rules.iter().filter(|it| it.pod_template.is_empty());
    let selectors = written.flat_map(|it| it.matches.kinds());
    let selectors = Vec::from_iter(selectors.filter(|it| it.name().is_some()).take(1000));
    let (mut all, mut fetched) = (Vec::new(), 0);
    for it in served.iter().filter(|it| it.subresource.is_empty()) {
        let mut known = KnownKind {
            group: it.group.clone(),
            version: it.version.clone(),
            kind: it.kind.clone(),
            resource: it.resource.clone(),
            schema: Schema::default(),
        };
        if fetched < MAX_SCHEMAS
            && selectors.iter().any(|selector| known.is_named_by(selector))
            && !(trusts_table && built_in::kind(&known.api_version(), &it.kind).is_some())
        {
            let collection = Collection::new(&it.group, &it.version, &it.resource);
            let kind = Gvk {
                group: it.group.clone(),
                version: it.version.clone(),
                kind: it.kind.clone(),
            };
            // An aggregated API need publish none.
            known.schema = (cluster.schemas.of(collection, &kind).await).unwrap_or_default();
            fetched += 1;
        }
        all.push(known);
    }
    let are_served = true;
    KnownKinds { all, are_served }
}
