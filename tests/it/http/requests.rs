//! Which requests reach the handler.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use http::{Method, Request};
use onceward::{Fingerprint, ManualClock, Quota};

use super::client::{anonymous, post};
use super::*;
use crate::support::HOUR;

const JSON: &str = "application/json";

fn form(boundary: &str, amount: &str, note: &str) -> (String, String) {
    let field = |name, value| {
        format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n"
        )
    };
    let body = format!("{}{}--{boundary}--\r\n", field("amount", amount), field("note", note));
    (format!("multipart/form-data; boundary={boundary}"), body)
}

#[test]
fn fingerprints_are_frozen() {
    let of = |content_type: &str, body: &str| {
        let request = Request::post("/pay?a=1").header("content-type", content_type).body(());
        onceward_http::request_fingerprint(&request.unwrap().into_parts().0, body.as_bytes())
    };
    let parts = |rest: &[&[u8]]| {
        let head: [&[u8]; 4] = [b"onceward-http 1", b"POST", b"/pay", b"a=1"];
        head.iter().chain(rest).fold(Fingerprint::builder(), |all, part| all.part(part)).finish()
    };
    assert_eq!(of("text/plain", "hello"), parts(&[b"bytes", b"hello"]));
    assert_eq!(of(JSON, r#"{"a":null}"#), parts(&[b"json", b"{s\x01\0\0\0\0\0\0\0an}"]));
    let field = "--B\r\nContent-Disposition: form-data; name=a\r\n\r\nx\r\n--B--";
    assert_eq!(
        of("multipart/form-data; boundary=B", field),
        parts(&[
            b"multipart",
            &1u64.to_le_bytes(),
            b"content-disposition",
            b"form-data; name=a",
            b"x"
        ])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn other_methods_pass_through() {
    for version in VERSIONS {
        let (client, runs) = serve(version, layer(), numbered).await;
        for method in [Method::GET, Method::OPTIONS] {
            client.send(anonymous("/", "key").method(method), "").await.assert_fresh(200);
        }
        for method in [Method::PUT, Method::DELETE] {
            client.send(Request::post("/").method(method), "").await.assert_fresh(200);
        }
        let patch = async || client.send(post("/", "key").method(Method::PATCH), "").await;
        let first = patch().await;
        patch().await.assert_replays(&first);
        assert_eq!(runs.count(), 5);

        let custom = layer().methods([Method::PUT]).header("x-request-id".parse().unwrap());
        let (client, _) = serve(version, custom, numbered).await;
        client.send(Request::post("/"), "").await.assert_fresh(200);
        client
            .send(post("/", "key").method(Method::PUT), "")
            .await
            .assert_problem(400, "missing-key");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_key_or_no_tenant_is_refused() {
    for version in VERSIONS {
        let layer = layer().documentation_url("https://example.com/keys");
        let (client, runs) = serve(version, layer, numbered).await;
        let missing = client.send(Request::post("/"), "").await;
        missing.assert_problem(400, "missing-key");
        assert_eq!(missing.json()["type"], "https://example.com/keys#missing-key");
        let long = "k".repeat(256);
        for key in [
            "",
            "\"\"",
            "\"open",
            "\"a\"b",
            "\"\\n\"",
            "a, b",
            "a b",
            "a\"b",
            &long,
            &format!("\"{long}\""),
        ] {
            client.send(post("/", key), "").await.assert_problem(400, "invalid-key");
        }
        let accented = Request::post("/").header("idempotency-key", "é".as_bytes());
        client.send(accented, "").await.assert_problem(400, "invalid-key");
        let repeated = post("/", "key").header("idempotency-key", "key");
        client.send(repeated, "").await.assert_problem(400, "invalid-key");
        client.send(anonymous("/", "key"), "").await.assert_problem(401, "no-tenant");
        let nameless = anonymous("/", "key").header("authorization", "Bearer sk_");
        client.send(nameless, "").await.assert_problem(401, "no-tenant");
        assert_eq!(runs.count(), 0);
        client.send(post("/", &long[1..]), "").await.assert_fresh(200);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_quoted_and_the_bare_form_name_one_key_of_one_tenant() {
    for version in VERSIONS {
        let (client, _) = serve(version, layer(), numbered).await;
        let first = client.send(post("/", r"a\b"), "").await;
        client.send(post("/", r#""a\\b""#), "").await.assert_replays(&first);
        client.send(post("/", r#""a\\b";ignored=1"#), "").await.assert_replays(&first);
        let bob = anonymous("/", r"a\b").header("authorization", "Bearer sk_bob");
        assert_eq!(client.send(bob, "").await.body, "run 2");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_route_can_make_the_key_optional() {
    for version in VERSIONS {
        let layer = layer().key_optional_if(|parts| parts.uri.path() == "/search");
        let (client, _) = serve(version, layer, numbered).await;
        client.send(Request::post("/pay"), "").await.assert_problem(400, "missing-key");
        client.send(Request::post("/search"), "").await.assert_fresh(200);
        client.send(post("/search", ""), "").await.assert_problem(400, "invalid-key");
        let first = client.send(post("/search", "key"), "").await;
        client.send(post("/search", "key"), "").await.assert_replays(&first);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_key_for_another_request_is_refused() {
    for version in VERSIONS {
        let (layer, runs) = (layer(), Runs::default());
        // Nested, where axum hides the prefix, and layered twice.
        let inner = runs.router(numbered).layer(layer.clone()).layer(layer);
        let client =
            listen(version, Router::new().nest("/a", inner.clone()).nest("/b", inner)).await;
        client.send(post("/a/pay?x=1", "key"), "body").await.assert_fresh(200);
        for (request, body) in [
            (post("/a/pay?x=1", "key").method(Method::PATCH), "body"),
            (post("/b/pay?x=1", "key"), "body"),
            (post("/a/refund?x=1", "key"), "body"),
            (post("/a/pay?x=2", "key"), "body"),
            (post("/a/pay?x=1", "key"), "other"),
        ] {
            client.send(request, body).await.assert_problem(422, "key-reused");
        }
        assert_eq!(runs.count(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_clients_vary_between_retries_does_not_count() {
    for version in VERSIONS {
        let echo = async |_, request: axum::extract::Request| request.into_body();
        let (client, _) = serve(version, layer(), echo).await;
        let send = async |key, (content_type, body): (String, String)| {
            client.send(post("/", key).header("content-type", content_type), body).await
        };
        let json = async |key, body: &str| send(key, (JSON.into(), body.into())).await;
        let first = json("json", r#"{"a":9007199254740992,"b":["é"]}"#).await;
        assert_eq!(first.body, r#"{"a":9007199254740992,"b":["é"]}"#);
        let varied = (
            "Application/JSON; charset=utf-8".into(),
            "{ \"b\": [\"\\u00e9\"],\r\n \"a\": 9007199254740992 }".into(),
        );
        send("json", varied).await.assert_replays(&first);
        json("json", r#"{"a":9007199254740993,"b":["é"]}"#).await.assert_problem(422, "key-reused");
        json("broken", "{1").await.assert_fresh(200);
        json("broken", "{2").await.assert_problem(422, "key-reused");

        let first = send("form", form("one", "10", "")).await;
        send("form", form("another", "10", "")).await.assert_replays(&first);
        send("form", form("one", "11", "")).await.assert_problem(422, "key-reused");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn hooks_select_fields_or_supply_the_fingerprint() {
    for version in VERSIONS {
        let (client, _) = serve(version, layer().fingerprint_without(["/note"]), numbered).await;
        let json =
            async |body| client.send(post("/", "json").header("content-type", JSON), body).await;
        let first = json(r#"{"note":1,"item":{"note":1}}"#).await;
        json(r#"{"note":2,"item":{"note":1}}"#).await.assert_replays(&first);
        json(r#"{"note":1,"item":{"note":2}}"#).await.assert_problem(422, "key-reused");
        let send = async |(kind, body)| {
            client.send(post("/", "form").header::<_, String>("content-type", kind), body).await
        };
        let first = send(form("B", "10", "one")).await;
        send(form("B", "10", "two")).await.assert_replays(&first);

        let by_length = layer().fingerprint(|_, body| Fingerprint::of(body.len().to_le_bytes()));
        let (client, _) = serve(version, by_length, numbered).await;
        let first = client.send(post("/a", "key"), "one").await;
        client.send(post("/b", "key"), "two").await.assert_replays(&first);
        client.send(post("/a", "key"), "three").await.assert_problem(422, "key-reused");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_after_expiry_is_a_new_operation() {
    for version in VERSIONS {
        let clock = ManualClock::new();
        let store = Store::builder().clock(clock.clone()).in_memory().unwrap();
        let (client, _) = serve(version, layer_on(&store).ttl(HOUR), numbered).await;
        let first = client.send(post("/", "key"), "").await;
        clock.advance(HOUR - Duration::from_secs(1));
        client.send(post("/", "key"), "").await.assert_replays(&first);
        clock.advance(Duration::from_secs(1));
        assert_eq!(client.send(post("/", "key"), "another").await.body, "run 2");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_body_over_the_limit_is_refused_before_any_claim() {
    for version in VERSIONS {
        let store = Store::in_memory().unwrap();
        let (client, _) = serve(version, layer_on(&store).max_request_bytes(8), numbered).await;
        let streamed = |chunks: [&'static str; 2]| {
            Body::from_stream(futures_util::stream::iter(chunks.map(Ok::<_, Infallible>)))
        };
        client.send(post("/", "key"), "123456789").await.assert_problem(413, "body-too-large");
        client
            .send(post("/", "key"), streamed(["1234", "56789"]))
            .await
            .assert_problem(413, "body-too-large");
        assert_eq!(store.stats().await.unwrap().claimed, 0);
        let first = client.send(post("/", "key"), streamed(["1234", "5678"])).await;
        client.send(post("/", "key"), "12345678").await.assert_replays(&first);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn at_a_quota_or_without_a_store_the_handler_does_not_run() {
    for version in VERSIONS {
        let store = Store::builder().tenant_quota(Quota::new().keys(1)).in_memory().unwrap();
        let (client, runs) = serve(version, layer_on(&store), numbered).await;
        let first = client.send(post("/", "one"), "").await;
        client.send(post("/", "two"), "").await.assert_problem(429, "quota-exceeded");
        client.send(post("/", "one"), "").await.assert_replays(&first);
        store.close().await.unwrap();
        let refused = client.send(post("/", "two"), "").await;
        refused.assert_problem(503, "store-unavailable");
        assert_eq!((runs.count(), refused.headers["retry-after"].as_bytes()), (1, &b"1"[..]));
    }
}
