//! Reads the rest of a request's body after the request has been refused.
//!
//! hyper closes a connection whose body was dropped unread. A client that is still sending then
//! gets a broken pipe in place of our `Status`, and one that had finished loses its next request.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http::header::EXPECT;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::runtime::Handle;
use tower::BoxError;

use super::refusal::MAX_BODY;
use crate::net::server::Body;

const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

/// The request, with a body that is read to its end even if it is dropped.
pub(super) fn read_to_end(request: Request<Incoming>) -> Request<Body> {
    // A client that waits for `100 Continue` sends no body once it has its refusal.
    if request.body().is_end_stream() || request.headers().contains_key(EXPECT) {
        return request.map(|body| body.map_err(BoxError::from).boxed_unsync());
    }
    request.map(|body| Unread(Some(body)).boxed_unsync())
}

/// `None` once the body has ended.
struct Unread(Option<Incoming>);

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some(rest) = self.0.take().filter(|rest| !rest.is_end_stream())
            && let Ok(runtime) = Handle::try_current()
        {
            let mut rest = Limited::new(rest, MAX_BODY);
            runtime.spawn(async move {
                let discard = async { while let Some(Ok(_)) = rest.frame().await {} };
                tokio::time::timeout(DISCARD_TIMEOUT, discard).await
            });
        }
    }
}

impl http_body::Body for Unread {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Some(body) = &mut self.0 else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            self.0 = None;
        }
        Poll::Ready(frame.map(|frame| frame.map_err(BoxError::from)))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        (self.0.as_ref()).map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}
