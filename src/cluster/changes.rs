//! Says when objects of a resource change, without keeping any of them.

use std::convert::Infallible;
use std::time::Duration;

use tower::BoxError;
use tracing::debug;

use super::api::Api;
use super::watch::{Event, Watch, WatchError};
use crate::k8s::collection::Collection;
use crate::k8s::pointer::text;

const RETRY: Duration = Duration::from_secs(1);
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
        let Err(error) = follow_until_failed(&api, collection, &report).await;
        debug!(resource = collection.resource, %error, "watch broke");
        report(Change::Lost);
        tokio::time::sleep(RETRY).await;
    }
}

async fn follow_until_failed(
    api: &Api,
    collection: Collection<'_>,
    report: &impl Fn(Change<'_>),
) -> Result<Infallible, BoxError> {
    let list = api
        .get_as(&format!("{}?limit=1", collection.path()), METADATA_LIST)
        .await?;
    let since = text(&list, "/metadata/resourceVersion").to_owned();
    let (mut watch, mut is_following) = (Watch::of_metadata(api, collection, since), false);
    loop {
        match watch.next().await {
            Ok(Event::Alive) if is_following => {}
            Ok(Event::Alive) => {
                is_following = true;
                report(Change::Following);
            }
            Ok(Event::Applied(object) | Event::Deleted(object)) => report(Change::Object {
                namespace: text(&object, "/metadata/namespace"),
                name: text(&object, "/metadata/name"),
            }),
            // Going on from the same version brings what happened in the meantime.
            Err(WatchError::Interrupted(cause)) => {
                debug!(resource = collection.resource, cause, "watch interrupted");
                is_following = false;
                report(Change::Lost);
                tokio::time::sleep(RETRY).await;
            }
            Err(error) => return Err(error.into()),
        }
    }
}
