//! A client on a real socket, with a connection for each request.

use std::net::SocketAddr;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version, request};
use http_body_util::BodyExt;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub address: SocketAddr,
    pub version: Version,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

/// A POST by the account `alice`.
pub fn post(path: &str, key: &str) -> request::Builder {
    anonymous(path, key).header("authorization", "Bearer sk_alice")
}

pub fn anonymous(path: &str, key: &str) -> request::Builder {
    Request::post(path).header("idempotency-key", key)
}

impl Client {
    pub async fn send(self, request: request::Builder, body: impl Into<Body>) -> Reply {
        self.try_send(request, body).await.unwrap()
    }

    pub async fn try_send(
        self,
        request: request::Builder,
        body: impl Into<Body>,
    ) -> Result<Reply, Failure> {
        let socket = TokioIo::new(tokio::net::TcpStream::connect(self.address).await?);
        let mut request = request.header("te", "trailers").body(body.into())?;
        // Both halves are polled here, so that dropping this future closes the socket.
        let read = async |response: Response<hyper::body::Incoming>| {
            let (parts, body) = response.into_parts();
            let body = body.collect().await?;
            let trailers = body.trailers().cloned();
            Ok(Reply {
                status: parts.status.as_u16(),
                headers: parts.headers,
                body: body.to_bytes(),
                trailers,
            })
        };
        if self.version == Version::HTTP_2 {
            *request.uri_mut() = format!("http://localhost{}", request.uri()).parse()?;
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
            beside(connection, async { read(sender.send_request(request).await?).await }).await
        } else {
            request.headers_mut().entry("host").or_insert("localhost".parse()?);
            let (mut sender, connection) = http1::handshake(socket).await?;
            beside(connection, async { read(sender.send_request(request).await?).await }).await
        }
    }
}

async fn beside<T>(connection: impl Future, exchange: impl Future<Output = T>) -> T {
    let connection = async {
        connection.await;
        std::future::pending().await
    };
    tokio::select! { output = exchange => output, never = connection => never }
}

impl Reply {
    pub fn is_replay(&self) -> bool {
        self.headers.get("idempotent-replayed").is_some_and(|value| value == "true")
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn is_problem(&self, name: &str) -> bool {
        self.headers.get("content-type").is_some_and(|value| value == "application/problem+json")
            && self.json()["type"].as_str().unwrap().ends_with(&format!("#{name}"))
    }

    #[track_caller]
    pub fn assert_problem(&self, status: u16, name: &str) {
        assert!(self.status == status && self.is_problem(name), "{self:?}");
        assert_eq!(self.json()["status"], status);
    }

    #[track_caller]
    pub fn assert_fresh(&self, status: u16) {
        assert!(
            self.status == status && !self.is_replay() && !self.body.starts_with(b"{\"detail"),
            "{self:?}"
        );
    }

    #[track_caller]
    pub fn assert_replays(&self, first: &Self) {
        assert!(self.is_replay(), "{self:?}");
        assert_eq!((self.status, &self.body), (first.status, &first.body));
    }
}
