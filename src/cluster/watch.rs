//! The one way to watch a collection. It notices a connection that has gone silent, as one does
//! that a NAT or load balancer has forgotten.

use std::pin::Pin;
use std::time::Duration;

use futures::{AsyncBufReadExt, Stream, TryStreamExt};
use http::{Request, header};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use super::api::{Api, ApiError, DEADLINE, USER_AGENT, root_cause};
use crate::k8s::collection::escape;
use crate::k8s::pointer::text;

/// The server ends each request after this long. Nothing else shows that a quiet one is alive.
const REQUEST_SECONDS: u64 = 20;
/// The silence, past the time at which a request should end, after which it counts as lost.
const GRACE: Duration = Duration::from_secs(5);
const OBJECTS: &str = "application/json";
pub(crate) const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

pub(crate) enum WatchEvent {
    /// The server was heard, and had no change to tell. The first event is one of these.
    Alive,
    Applied(Value),
    Deleted(Value),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum WatchError {
    /// The connection is lost, and the watch can go on where it was.
    #[error("{0}")]
    Interrupted(String),
    /// Only a new list can tell what has changed.
    #[error("{0}")]
    Failed(ApiError),
}

type Lines = Pin<Box<dyn Stream<Item = std::io::Result<String>> + Send>>;

pub(crate) struct Watch {
    api: Api,
    path: String,
    accept: &'static str,
    resource_version: String,
    /// The open request, and when it should end.
    open: Option<(Lines, Instant)>,
}

impl Watch {
    pub(crate) fn of_objects(api: &Api, path: &str, since: &str) -> Self {
        Self {
            api: api.clone(),
            path: path.to_owned(),
            accept: OBJECTS,
            resource_version: since.to_owned(),
            open: None,
        }
    }

    pub(crate) fn of_metadata(api: &Api, path: &str, since: &str) -> Self {
        Self {
            accept: METADATA_ONLY,
            ..Self::of_objects(api, path, since)
        }
    }

    pub(crate) fn resource_version(&self) -> &str {
        &self.resource_version
    }

    pub(crate) async fn next(&mut self) -> Result<WatchEvent, WatchError> {
        match self.next_in_request().await? {
            Some(event) => Ok(event),
            None => self.open().await.map(|()| WatchEvent::Alive),
        }
    }

    /// `None` once the server has ended the request that is open.
    pub(crate) async fn next_in_request(&mut self) -> Result<Option<WatchEvent>, WatchError> {
        let Some((mut lines, end)) = self.open.take() else {
            return Ok(None);
        };
        let line = timeout_at(end.max(Instant::now()) + GRACE, lines.try_next()).await;
        let line = line.map_err(|_| self.silent())?;
        let Some(line) = line.map_err(|error| WatchError::Interrupted(root_cause(&error)))? else {
            return Ok(None);
        };
        self.open = Some((lines, end));
        self.read(&line).map(Some)
    }

    pub(crate) async fn open(&mut self) -> Result<(), WatchError> {
        let joint = if self.path.contains('?') { '&' } else { '?' };
        let query = format!(
            "watch=1&allowWatchBookmarks=true&timeoutSeconds={REQUEST_SECONDS}&resourceVersion={}",
            escape(&self.resource_version)
        );
        let request = Request::get(format!("{}{joint}{query}", self.path))
            .header(header::ACCEPT, self.accept)
            .header(header::USER_AGENT, USER_AGENT)
            .body(Vec::new())
            .map_err(|error| self.unreadable(&error))?;
        let client = self.api.client();
        let reply = timeout(DEADLINE, client.request_stream(request)).await;
        let body = reply
            .map_err(|_| self.silent())?
            .map_err(|error| match error {
                kube::Error::Api(status) => refused(status.code, &status.message),
                other => WatchError::Failed(ApiError::Unreachable(root_cause(&other))),
            })?;
        let end = Instant::now() + Duration::from_secs(REQUEST_SECONDS);
        self.open = Some((Box::pin(body.lines()), end));
        Ok(())
    }

    fn read(&mut self, line: &str) -> Result<WatchEvent, WatchError> {
        let mut event: Value =
            serde_json::from_str(line).map_err(|error| self.unreadable(&error))?;
        let object = event.get_mut("object").map(Value::take).unwrap_or_default();
        text(&object, "/metadata/resourceVersion").clone_into(&mut self.resource_version);
        match text(&event, "/type") {
            "ERROR" => {
                let code = object.get("code").and_then(|it| u16::deserialize(it).ok());
                Err(refused(code.unwrap_or(500), text(&object, "/message")))
            }
            "BOOKMARK" => Ok(WatchEvent::Alive),
            "DELETED" => Ok(WatchEvent::Deleted(object)),
            _ => Ok(WatchEvent::Applied(object)),
        }
    }

    /// What forgot this connection has forgotten the idle ones too, and a request would hang on each.
    fn silent(&self) -> WatchError {
        self.api.close_idle();
        WatchError::Interrupted("the watch has gone silent".to_owned())
    }

    fn unreadable(&self, error: &dyn std::error::Error) -> WatchError {
        let (path, cause) = (self.path.clone(), root_cause(error));
        WatchError::Failed(ApiError::Unreadable { path, cause })
    }
}

fn refused(code: u16, message: &str) -> WatchError {
    let message = message.to_owned();
    WatchError::Failed(ApiError::Refused { code, message })
}

impl From<WatchError> for ApiError {
    fn from(error: WatchError) -> Self {
        match error {
            WatchError::Interrupted(cause) => Self::Unreachable(cause),
            WatchError::Failed(error) => error,
        }
    }
}
