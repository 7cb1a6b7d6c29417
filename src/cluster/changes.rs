//! Says when objects of a resource change, without keeping any of them.

use std::time::Duration;

use futures::{AsyncBufReadExt, TryStreamExt};
use http::{Request, header};
use serde_json::Value;
use tower::BoxError;
use tracing::debug;

use super::api::{Api, Collection, escape, text};

const RETRY: Duration = Duration::from_secs(1);
/// The server ends each watch after this long. Nothing else shows that a quiet one is alive.
const WATCH_SECONDS: u64 = 50;
const WATCH_DEADLINE: Duration = Duration::from_secs(WATCH_SECONDS + 10);
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

pub(crate) enum Change<'a> {
    /// Every change from now on will be reported.
    Following,
    Object {
        namespace: &'a str,
        name: &'a str,
    },
    /// Changes may be missed until the next `Following`.
    Lost,
}

/// Never returns: a broken watch is reported and started again.
pub(crate) async fn follow(api: Api, collection: Collection<'_>, report: impl Fn(Change<'_>)) {
    loop {
        if let Err(error) = follow_until_broken(&api, collection, &report).await {
            debug!(resource = collection.resource, %error, "watch broke");
        }
        report(Change::Lost);
        tokio::time::sleep(RETRY).await;
    }
}

async fn follow_until_broken(
    api: &Api,
    collection: Collection<'_>,
    report: &impl Fn(Change<'_>),
) -> Result<(), BoxError> {
    let path = collection.path();
    let list = api
        .get_as(&format!("{path}?limit=1"), METADATA_LIST)
        .await?;
    let mut version = text(&list, "/metadata/resourceVersion").to_owned();
    let mut announced = false;
    loop {
        let request = Request::get(format!(
            "{path}?watch=1&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={}",
            escape(&version)
        ))
        .header(header::ACCEPT, METADATA_ONLY)
        .body(Vec::new())?;
        let watch = async {
            let mut lines = std::pin::pin!(api.client().request_stream(request).await?.lines());
            if !std::mem::replace(&mut announced, true) {
                report(Change::Following);
            }
            while let Some(line) = lines.try_next().await? {
                version = pass_on(&line, report)?;
            }
            Ok::<(), BoxError>(())
        };
        tokio::time::timeout(WATCH_DEADLINE, watch).await??;
    }
}

/// Reports one event, and gives the version from which to go on.
fn pass_on(line: &str, report: &impl Fn(Change<'_>)) -> Result<String, BoxError> {
    let event: Value = serde_json::from_str(line)?;
    match text(&event, "/type") {
        "ERROR" => return Err(text(&event, "/object/message").into()),
        "BOOKMARK" => {}
        _ => report(Change::Object {
            namespace: text(&event, "/object/metadata/namespace"),
            name: text(&event, "/object/metadata/name"),
        }),
    }
    Ok(text(&event, "/object/metadata/resourceVersion").to_owned())
}
