//! The way into the write pipeline for kubegate's own background writes. No listener leads here.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use super::admit::Admit;
use super::authenticate::{Authenticated, Caller};
use super::classify::Classify;
use super::refusal::Refusal;
use super::respond::status;
use crate::admission::rights::{BackgroundWriter, BackgroundWrites};
use crate::cluster::api::ApiError;
use crate::net::server::{full, read_body};

const MAX_REPLY: usize = 32 << 20;

pub(super) fn writes(admit: Admit) -> BackgroundWrites {
    let send = move |(request, writer): (Request<Bytes>, BackgroundWriter)| {
        let (request, caller) = (request.map(full), Caller::Background(Arc::new(writer)));
        let answer = Classify {
            inner: admit.clone(),
        }
        .oneshot(Authenticated { request, caller });
        async move {
            let (head, body) = match answer.await {
                Err(Refusal::Unreachable(cause) | Refusal::Interrupted(cause)) => {
                    return Err(ApiError::Unreachable(cause));
                }
                answer => answer.unwrap_or_else(status).into_parts(),
            };
            let body = read_body(body, MAX_REPLY).await;
            let body = body.map_err(|error| ApiError::Unreachable(error.to_string()))?;
            Ok(Response::from_parts(head, body))
        }
    };
    BoxCloneSyncService::new(tower::service_fn(send))
}
