//! Lets a body be read, in whole or in part, and then sent on as it came.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use tower::BoxError;

use crate::k8s::support::locked;
use crate::net::server::Body;
use crate::proxy::refusal::MAX_BODY;

type Next = Option<Result<Frame<Bytes>, BoxError>>;

pub(super) struct ReplayableBody(Arc<Mutex<Recording>>);

#[derive(Default)]
struct Recording {
    read: BytesMut,
    /// What followed the data, if the reader got that far: the end, trailers or a failure.
    ending: Option<Next>,
    rest: Body,
}

impl ReplayableBody {
    pub(super) fn new(body: Body) -> Self {
        Self(Arc::new(Mutex::new(Recording {
            rest: body,
            ..Recording::default()
        })))
    }

    /// Ends early once it has given more than `MAX_BODY`.
    pub(super) fn reader(&self) -> Body {
        Self(Arc::clone(&self.0)).boxed_unsync()
    }

    pub(super) fn replay(self) -> Body {
        std::mem::take(&mut *locked(&self.0)).boxed_unsync()
    }
}

impl http_body::Body for ReplayableBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Next> {
        let mut recording = locked(&self.0);
        if recording.ending.is_some() || recording.read.len() > MAX_BODY {
            return Poll::Ready(None);
        }
        Poll::Ready(
            match ready!(Pin::new(&mut recording.rest).poll_frame(context)) {
                Some(Ok(frame)) if frame.is_data() => {
                    recording.read.extend(frame.data_ref().cloned());
                    Some(Ok(frame))
                }
                Some(Err(error)) => {
                    let copy = error.to_string().into();
                    recording.ending = Some(Some(Err(error)));
                    Some(Err(copy))
                }
                ending => {
                    recording.ending = Some(ending);
                    None
                }
            },
        )
    }

    fn size_hint(&self) -> SizeHint {
        locked(&self.0).rest.size_hint()
    }
}

impl http_body::Body for Recording {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Next> {
        if !self.read.is_empty() {
            let read = std::mem::take(&mut self.read);
            return Poll::Ready(Some(Ok(Frame::data(read.freeze()))));
        }
        match &mut self.ending {
            Some(ending) => Poll::Ready(ending.take()),
            None => Pin::new(&mut self.rest).poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        let is_over = (self.ending.as_ref()).map_or(self.rest.is_end_stream(), Option::is_none);
        self.read.is_empty() && is_over
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.size_hint().exact();
        let whole = rest.and_then(|rest| rest.checked_add(self.read.len().try_into().ok()?));
        whole.map(SizeHint::with_exact).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use futures::stream;
    use http_body_util::StreamBody;

    use super::*;
    use crate::net::server::{BodyError, read_body};

    fn body(chunks: Vec<Result<Vec<u8>, &'static str>>) -> Body {
        let frame = |chunk: Result<Vec<u8>, &str>| Ok(Frame::data(Bytes::from(chunk?)));
        StreamBody::new(stream::iter(chunks.into_iter().map(frame))).boxed_unsync()
    }

    #[tokio::test]
    async fn a_body_over_the_limit_is_held_in_part_and_replayed_whole() {
        let chunks: Vec<Vec<u8>> = (0..8).map(|byte| vec![byte; 1 << 20]).collect();
        let replayable = ReplayableBody::new(body(chunks.iter().cloned().map(Ok).collect()));
        let read = read_body(replayable.reader(), MAX_BODY).await;
        assert!(matches!(read, Err(BodyError::OverLimit(_))));
        assert_eq!(locked(&replayable.0).read.len(), 4 << 20);
        assert!(replayable.replay().collect().await.unwrap().to_bytes() == chunks.concat());
    }

    #[tokio::test]
    async fn a_body_that_broke_off_is_not_replayed_as_complete() {
        let replayable = ReplayableBody::new(body(vec![Ok(b"{}".to_vec()), Err("reset")]));
        assert!(read_body(replayable.reader(), MAX_BODY).await.is_err());
        let replayed = replayable.replay().collect().await;
        assert_eq!(replayed.unwrap_err().to_string(), "reset");
    }
}
