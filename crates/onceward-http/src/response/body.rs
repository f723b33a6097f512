//! A body that is read into memory up to a limit, and streams the rest.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The body of the layer's responses.
///
/// It can be made from [`Bytes`], as the layer requires of request bodies. Without axum, wrap
/// hyper's request body in it with [`new`](Self::new).
#[derive(Default)]
pub struct Body {
    pub(crate) data: Bytes,
    pub(crate) tail: Tail,
}

/// What follows the bytes that are in memory.
#[derive(Default)]
pub(crate) enum Tail {
    #[default]
    Nothing,
    Trailers(Box<HeaderMap>),
    /// The rest of a body that is over the limit, or was never read.
    Unread(UnsyncBoxBody<Bytes, BoxError>),
    Broken(BoxError),
}

impl Body {
    /// Wraps any body.
    pub fn new<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        Self { data: Bytes::new(), tail: Tail::Unread(body.map_err(Into::into).boxed_unsync()) }
    }

    /// Reads the body into memory, up to the chunk that passes `limit`. The returned body yields
    /// the same bytes, trailers and error as this one would have.
    pub(crate) async fn buffer(self, limit: usize) -> Self {
        let Tail::Unread(mut unread) = self.tail else { return self };
        if http_body::Body::size_hint(&unread).lower() > limit as u64 {
            return Self { tail: Tail::Unread(unread), ..self };
        }
        let mut data = BytesMut::from(self.data);
        let tail = loop {
            if data.len() > limit {
                break Tail::Unread(unread);
            }
            match unread.frame().await.map(|frame| frame.map(Frame::into_data)) {
                // Most bodies are one chunk, which need not be copied.
                Some(Ok(Ok(chunk)))
                    if data.is_empty()
                        && chunk.len() <= limit
                        && http_body::Body::is_end_stream(&unread) =>
                {
                    return chunk.into();
                }
                Some(Ok(Ok(chunk))) => data.extend_from_slice(&chunk),
                Some(Ok(Err(other))) => match other.into_trailers() {
                    Ok(trailers) => break Tail::Trailers(trailers.into()),
                    Err(_unknown_frame) => {}
                },
                Some(Err(error)) => break Tail::Broken(error),
                None => break Tail::Nothing,
            }
        };
        Self { data: data.freeze(), tail }
    }
}

impl From<Bytes> for Body {
    fn from(data: Bytes) -> Self {
        Self { data, tail: Tail::Nothing }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.data)))));
        }
        if let Tail::Unread(unread) = &mut self.tail {
            return Pin::new(unread).poll_frame(context);
        }
        Poll::Ready(match std::mem::take(&mut self.tail) {
            Tail::Trailers(trailers) => Some(Ok(Frame::trailers(*trailers))),
            Tail::Broken(error) => Some(Err(error)),
            Tail::Nothing | Tail::Unread(_) => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && match &self.tail {
                Tail::Nothing => true,
                Tail::Unread(unread) => unread.is_end_stream(),
                Tail::Trailers(_) | Tail::Broken(_) => false,
            }
    }

    fn size_hint(&self) -> SizeHint {
        let buffered = self.data.len() as u64;
        match &self.tail {
            Tail::Nothing => SizeHint::with_exact(buffered),
            Tail::Unread(unread) if buffered == 0 => unread.size_hint(),
            // Without a length HTTP/1.1 uses chunked encoding, which is the only one that can carry
            // trailers or show the client that the body broke off.
            _ => SizeHint::new(),
        }
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
