//! Fixes who the server will take the caller for.
//!
//! A token, or the lack of one, goes through untouched. A client certificate becomes
//! impersonation. Refuses an untrusted certificate, and an `--as` that its holder may not use.
//! A temporary proxy refuses everybody but its owner.

use std::sync::Arc;
use std::task::{Context, Poll};

use http::{HeaderMap, Request, Response, header};
use tower::Service;

use super::identity::{impersonation, token};
use super::owner::{Owner, OwnerProof};
use super::refusal::Refusal;
use super::{ResponseFuture, headers, unread};
use crate::admission::rights::BackgroundWriter;
use crate::admission::webhook::handover::JUDGED;
use crate::cluster::api::Api;
use crate::k8s::attributes::UserInfo;
use crate::net::server::{Body, Peer, Received};

pub(super) struct Authenticated {
    pub(super) request: Request<Body>,
    pub(super) caller: Caller,
}

#[derive(Clone)]
pub(super) enum Caller {
    /// The server authenticates the caller's own headers, on a connection with no credential.
    Forwarded,
    /// Our credential, with headers that impersonate this user.
    Impersonated(Arc<UserInfo>),
    /// Our credential as it is, because it is the caller's own.
    Owner(OwnerProof),
    /// Our credential, for a write of our own that is judged as another user's.
    Background(Arc<BackgroundWriter>),
}

/// An extension of a request whose certificate's holder acts as another user.
#[derive(Clone)]
pub(super) struct CertificateHolder(pub(super) Arc<UserInfo>);

#[derive(Clone)]
pub(super) struct Authenticate<S> {
    api: Api,
    owner: Option<Arc<Owner>>,
    inner: S,
}

impl<S> Authenticate<S> {
    pub(super) fn new(api: Api, owner: Option<Arc<Owner>>, inner: S) -> Self {
        Self { api, owner, inner }
    }
}

impl<S> Service<Received> for Authenticate<S>
where
    S: Service<Authenticated, Response = Response<Body>, Error = Refusal, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = Response<Body>;
    type Error = Refusal;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, Received { request, peer }: Received) -> ResponseFuture {
        let spare = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, spare);
        let (api, owner) = (self.api.clone(), self.owner.clone());
        Box::pin(async move {
            let mut request = unread::read_to_end(request);
            if impersonation::is_asked(request.headers())
                && let Ok(Some(holder)) = peer.certificate.user()
            {
                request.extensions_mut().insert(CertificateHolder(holder));
            }
            let caller = identify(&api, owner.as_deref(), &peer, request.headers_mut()).await?;
            inner.call(Authenticated { request, caller }).await
        })
    }
}

async fn identify(
    api: &Api,
    owner: Option<&Owner>,
    peer: &Peer,
    headers: &mut HeaderMap,
) -> Result<Caller, Refusal> {
    // First, or `Connection` could name the headers that are added below.
    headers::drop_hop_by_hop(headers);
    headers::remove_where(headers, |name| {
        // The server believes `X-Remote-*` from some client certificates, and ours may be one.
        name == header::HOST || name == header::EXPECT || name.as_str().starts_with("x-remote-")
    });
    if let Some(owner) = owner {
        return owner.recognize(headers).map(Caller::Owner);
    }
    headers::note_client(headers, peer.address.ip());
    if impersonation::has_extra(headers, JUDGED) {
        return Err(Refusal::Forbidden(format!(
            "the user extra {JUDGED} is reserved for kubegate"
        )));
    }
    let holder = match peer.certificate.user() {
        Ok(Some(holder)) => holder,
        Err(reason) if token::bearer(headers).is_none() => {
            return Err(Refusal::Certificate(reason));
        }
        _ => {
            token::keep_one(headers);
            return Ok(Caller::Forwarded);
        }
    };
    let user = match impersonation::requested(headers)? {
        Some(wanted) => {
            impersonation::authorize(api, &holder, &wanted).await?;
            Arc::new(impersonation::completed(wanted))
        }
        None => holder,
    };
    token::remove(headers);
    impersonation::write(headers, &user)?;
    Ok(Caller::Impersonated(user))
}
