//! What is stored and replayed.

use std::io;
use std::time::{Duration, SystemTime};

use axum::Extension;
use axum::body::Body;
use axum::response::AppendHeaders;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use onceward::{Record, Status};
use onceward_http::Disposition;
use onceward_testkit::disk::SimDisk;

use super::client::post;
use super::*;
use crate::support::{HOUR, on_simulated_disk};

/// The path is the status to answer with.
async fn with_status(run: u32, request: Request) -> (StatusCode, String) {
    (request.uri().path()[1..].parse().unwrap(), format!("run {run}"))
}

fn streamed(frames: Vec<io::Result<Frame<Bytes>>>) -> Body {
    let slowly = async |frame| {
        tokio::time::sleep(Duration::from_millis(2)).await;
        frame
    };
    Body::new(StreamBody::new(stream::iter(frames).then(slowly)))
}

fn data(text: &str) -> io::Result<Frame<Bytes>> {
    Ok(Frame::data(Bytes::copy_from_slice(text.as_bytes())))
}

#[test]
fn the_stored_form_is_frozen() {
    let response = http::Response::builder().status(402).header("x-id", "1").body("no").unwrap();
    assert_eq!(
        onceward_http::encode_response(&response),
        b"OWH1\x00\xfb\x92\x01\x01\x04x-id\x011\x02no\x00"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_status_decides_what_becomes_of_the_key() {
    for version in VERSIONS {
        let store = Store::in_memory().unwrap();
        let (client, _) = serve(version, layer_on(&store), with_status).await;
        let expected = [
            (&[200, 201, 303][..], Some(Status::Completed)),
            (&[400, 402, 404, 409, 500, 502], Some(Status::Failed)),
            (&[307, 405, 415], None),
            (&[401, 425, 429, 503], Some(Status::TurnedAway)),
            (&[408, 504], Some(Status::Abandoned)),
        ];
        for (statuses, stored) in expected {
            for &status in statuses {
                let path = format!("/{status}");
                let first = client.send(post(&path, &path), "").await;
                let record = store.tenant("alice").unwrap().get(&path).await.unwrap();
                assert_eq!(record.map(|record| record.status()), stored, "{status}");
                let retry = client.send(post(&path, &path), "").await;
                if matches!(stored, Some(Status::TurnedAway | Status::Abandoned)) {
                    retry.assert_problem(500, "outcome-unknown");
                    continue;
                }
                assert_eq!(
                    (retry.status, retry.is_replay(), retry.body == first.body),
                    (status, stored.is_some(), stored.is_some())
                );
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_classifier_and_a_response_can_decide_otherwise() {
    for version in VERSIONS {
        let classify = layer().classify(|parts| match parts.status.as_u16() {
            400 => Disposition::Release,
            504 => Disposition::Abandon,
            _ => Disposition::of(parts.status),
        });
        let handler = async |run, request: Request| {
            let chosen = request.uri().query().map(|_| Extension(Disposition::Fail));
            (chosen, with_status(run, request).await)
        };
        let (client, _) = serve(version, classify, handler).await;
        let twice = async |path| {
            client.send(post(path, path), "").await;
            client.send(post(path, path), "").await
        };
        twice("/400").await.assert_fresh(400);
        twice("/504").await.assert_problem(500, "outcome-unknown");
        assert!(twice("/400?final").await.is_replay());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn headers_replay_byte_for_byte_but_not_those_of_the_moment() {
    for version in VERSIONS {
        let handler = async |_, _| {
            let odd = HeaderValue::from_bytes(b"caf\xe9, \"b\"").unwrap();
            let plain = [
                ("link", "<a>"),
                ("link", "<a>"),
                ("set-cookie", "session=1"),
                ("date", "Mon, 01 Jan 2001 00:00:00 GMT"),
                ("connection", "X-Hop"),
                ("x-hop", "1"),
                ("keep-alive", "timeout=5"),
            ];
            (AppendHeaders([("link", odd)]), AppendHeaders(plain), "ok")
        };
        let (client, _) = serve(version, layer(), handler).await;
        let first = client.send(post("/", "key"), "").await;
        let retry = client.send(post("/", "key"), "").await;
        retry.assert_replays(&first);
        let links: Vec<_> =
            retry.headers.get_all("link").iter().map(HeaderValue::as_bytes).collect();
        assert_eq!(links, [&b"caf\xe9, \"b\""[..], b"<a>", b"<a>"]);
        assert_eq!(retry.headers["content-type"], first.headers["content-type"]);
        assert_ne!(retry.headers["date"], first.headers["date"]);
        assert!(first.headers.contains_key("set-cookie"));
        assert!(
            ["set-cookie", "x-hop", "keep-alive"]
                .iter()
                .all(|name| !retry.headers.contains_key(*name))
        );

        let (client, _) = serve(version, layer().replay_cookies(), handler).await;
        client.send(post("/", "key"), "").await;
        assert_eq!(client.send(post("/", "key"), "").await.headers["set-cookie"], "session=1");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_is_stored_whole_or_not_at_all() {
    for version in VERSIONS {
        let handler = async |_, request: Request| {
            let last = match request.uri().path() {
                "/breaks" => Err(io::Error::other("the source broke")),
                _ => {
                    Ok(Frame::trailers(HeaderMap::from_iter([("sum".parse().unwrap(), 3.into())])))
                }
            };
            ([("trailer", "sum")], streamed(vec![data("one "), data("two"), last]))
        };
        let (client, runs) = serve(version, layer(), handler).await;
        let first = client.send(post("/", "whole"), "").await;
        let retry = client.send(post("/", "whole"), "").await;
        retry.assert_replays(&first);
        assert_eq!(retry.body, "one two");
        assert_eq!(retry.trailers.unwrap()["sum"], "3");

        assert!(client.try_send(post("/breaks", "broken"), "").await.is_err());
        client.send(post("/breaks", "broken"), "").await.assert_problem(500, "outcome-unknown");
        assert_eq!(runs.count(), 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_response_over_the_limit_reaches_the_first_client_only() {
    for version in VERSIONS {
        let handler = async |_, request: Request| {
            let kibibytes = request.uri().query().unwrap().parse::<usize>().unwrap();
            match request.uri().path() {
                "/stream" => {
                    streamed((0..kibibytes / 64).map(|_| data(&"x".repeat(64 << 10))).collect())
                }
                _ => Body::from("x".repeat(kibibytes << 10)),
            }
        };
        let (client, runs) = serve(version, layer(), handler).await;
        // 1,088 KiB is the store's limit, which leaves no room for the headers.
        for (path, kibibytes) in [("/stream", 2048), ("/", 2048), ("/", 1088), ("/stream", 1024)] {
            let path = format!("{path}?{kibibytes}");
            let first = client.send(post(&path, &path), "").await;
            assert_eq!((first.status, first.body.len()), (200, kibibytes << 10));
            match client.send(post(&path, &path), "").await {
                retry if kibibytes == 1024 => retry.assert_replays(&first),
                retry => retry.assert_problem(500, "response-not-stored"),
            }
        }
        assert_eq!(runs.count(), 4);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_imported_result_replays_only_if_it_is_a_response() {
    for version in VERSIONS {
        let (store, expires_at) = (Store::in_memory().unwrap(), SystemTime::now() + HOUR);
        let response = onceward_http::encode_response(&http::Response::new("old"));
        let records = [("response", response), ("other", b"old".to_vec())];
        store
            .import(
                records.map(|(key, result)| {
                    Record::completed("alice", key, result, expires_at).unwrap()
                }),
            )
            .await
            .unwrap();
        let (client, runs) = serve(version, layer_on(&store), numbered).await;
        assert_eq!(client.send(post("/", "response"), "").await.body, "old");
        client.send(post("/", "other"), "").await.assert_problem(500, "response-unreadable");
        assert_eq!(runs.count(), 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_response_that_cannot_be_stored_is_still_sent() {
    for version in VERSIONS {
        let disk = SimDisk::new(0);
        let store = on_simulated_disk(&disk).unwrap();
        let handler = move |_, _| {
            disk.kill();
            async { "charged" }
        };
        let (client, _) = serve(version, layer_on(&store), handler).await;
        assert_eq!(client.send(post("/", "key"), "").await.body, "charged");
        client.send(post("/", "key"), "").await.assert_problem(503, "store-unavailable");
        assert_eq!(store.stats().await.unwrap().results_not_stored, 1);
    }
}
