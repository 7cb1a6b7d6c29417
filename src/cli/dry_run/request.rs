//! One manifest as a dry-run request: a create, or a server-side apply if the object exists.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use serde::Serialize;
use serde_json::Value;
use tower::BoxError;

use super::DryRunError;
use crate::cluster::api::{Api, ApiError};
use crate::cluster::catalog::ApiResource;
use crate::cluster::discovery::{Discovery, Resource};
use crate::engine::RuleResult;
use crate::k8s::attributes::{Operation, Target};
use crate::k8s::collection::Collection;
use crate::k8s::patch::apply::overlay_by_name;
use crate::k8s::pointer::text;
use crate::k8s::{credential, refusal, server_generated};
use crate::net::root_cause;

/// Longer than the server's own minute, so that the server reports a webhook that never answers.
const DEADLINE: Duration = Duration::from_secs(75);
const MAX_REPLY: usize = 32 << 20;
const QUERY: &str = "dryRun=All&fieldManager=kubegate-compare";

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DryRunVerdict {
    Allowed,
    /// By a policy.
    Denied,
    /// By the server, for a reason of its own.
    Refused,
    Error,
}

#[derive(Serialize)]
pub(crate) struct DryRunResult {
    pub(crate) verdict: DryRunVerdict,
    pub(crate) message: String,
    pub(crate) milliseconds: f64,
    /// What would be stored, or null.
    #[serde(skip)]
    pub(crate) object: Value,
}

impl DryRunResult {
    pub(super) fn allowed(object: Value, started: Instant) -> Self {
        Self {
            object,
            ..Self::rejected(DryRunVerdict::Allowed, String::new(), started)
        }
    }

    pub(super) fn rejected(verdict: DryRunVerdict, message: String, started: Instant) -> Self {
        Self {
            verdict,
            message,
            milliseconds: started.elapsed().as_micros() as f64 / 1000.0,
            object: Value::Null,
        }
    }
}

pub(crate) struct DryRun<'a> {
    served: &'a ApiResource,
    pub(crate) manifest: &'a Value,
    pub(crate) collection: Collection<'a>,
    /// The existing object, once `read_stored` has found one.
    pub(super) stored: Option<Value>,
}

impl<'a> DryRun<'a> {
    pub(super) fn new(served: &'a ApiResource, manifest: &'a Value) -> Self {
        let all = Collection::new(&served.group, &served.version, &served.resource);
        Self {
            served,
            manifest,
            collection: all.within(text(manifest, "/metadata/namespace")),
            stored: None,
        }
    }

    pub(super) fn name(&self) -> Option<&'a str> {
        Some(text(self.manifest, "/metadata/name")).filter(|name| !name.is_empty())
    }

    pub(crate) async fn discover(&self, at: &Discovery) -> Result<Arc<Resource>, DryRunError> {
        let found = at.resource(self.collection).await?;
        found.ok_or_else(|| DryRunError::skipped("its kind is not served"))
    }

    pub(crate) async fn read_stored(&mut self, api: &Api) -> Result<(), ApiError> {
        if let Some(name) = self.name() {
            self.stored = match api.find(&self.collection.item(name)).await {
                // Try a create. If the object does exist, the server's refusal says so.
                Err(error) if matches!(error.code(), Some(400 | 403 | 405)) => None,
                found => found?,
            };
        }
        Ok(())
    }

    pub(crate) fn target(&self) -> Target {
        let target = self.served.target(match self.stored {
            Some(_) => Operation::Update,
            None => Operation::Create,
        });
        target.at(self.collection.namespace, self.name().unwrap_or_default())
    }

    /// Roughly the object that the write would leave, without the server's defaults.
    pub(crate) fn applied(&self) -> Value {
        match &self.stored {
            Some(stored) => overlay_by_name(stored, self.manifest),
            None => self.manifest.clone(),
        }
    }

    /// Whether a message about this write could quote a Secret's data or another credential.
    pub(crate) fn may_expose_credential(&self, results: &[RuleResult]) -> bool {
        credential::in_kind(&self.served.kind) || results.iter().any(|result| result.saw_credential)
    }

    pub(crate) fn lacks_namespace(&self, result: &DryRunResult) -> bool {
        result.message == format!("namespaces {:?} not found", self.collection.namespace)
    }

    /// `object` is the manifest, or a mutated form of it.
    pub(crate) async fn send(&self, api: &Api, object: &Value) -> Result<DryRunResult, ApiError> {
        let started = Instant::now();
        let (code, mut reply) = tokio::time::timeout(DEADLINE, self.exchange(api, object))
            .await
            .map_err(|_| ApiError::Unreachable(format!("no answer within {DEADLINE:?}")))?
            .map_err(|error| ApiError::Unreachable(root_cause(&*error)))?;
        if code.is_success() {
            server_generated::scrub(&mut reply, object, self.stored.as_ref());
            return Ok(DryRunResult::allowed(reply, started));
        }
        let message = match text(&reply, "/message") {
            "" => code.to_string(),
            message => message.to_owned(),
        };
        if code == StatusCode::UNAUTHORIZED {
            return Err(ApiError::Refused { code: 401, message });
        }
        let verdict = verdict(code, &reply);
        Ok(DryRunResult::rejected(verdict, message, started))
    }

    async fn exchange(&self, api: &Api, object: &Value) -> Result<(StatusCode, Value), BoxError> {
        let request = match &self.stored {
            None => Request::post(format!("{}?{QUERY}", self.collection.path()))
                .header(header::CONTENT_TYPE, "application/json"),
            Some(stored) => {
                let path = self.collection.item(text(stored, "/metadata/name"));
                Request::patch(format!("{path}?{QUERY}&force=true"))
                    .header(header::CONTENT_TYPE, "application/apply-patch+yaml")
            }
        };
        let request = request.header(header::ACCEPT, "application/json");
        let request = request.body(object.to_string().into_bytes().into())?;
        let (head, body) = api.client().send(request).await?.into_parts();
        let bytes = Limited::new(body, MAX_REPLY).collect().await?.to_bytes();
        match serde_json::from_slice(&bytes) {
            // A gateway's error page is not JSON.
            Err(_) if !head.status.is_success() => Ok((head.status, Value::Null)),
            reply => Ok((head.status, reply?)),
        }
    }
}

fn verdict(code: StatusCode, status: &Value) -> DryRunVerdict {
    let message = text(status, "/message");
    // A 403 without details is the proxy's: a denial, unless it has the wording of an RBAC refusal.
    let is_proxy_denial = code == StatusCode::FORBIDDEN
        && status.get("details").is_none()
        && !refusal::is_by_rbac(message);
    if is_proxy_denial || refusal::denier(message).is_some() {
        DryRunVerdict::Denied
    } else if code.is_client_error() && code != StatusCode::TOO_MANY_REQUESTS {
        DryRunVerdict::Refused
    } else {
        DryRunVerdict::Error
    }
}
