//! Which two requests count as the same.

use onceward::Fingerprint;
use onceward_testkit::claimed;
use tower::ServiceExt;

use super::client::post;
use super::*;

const FORM: &str = "application/x-www-form-urlencoded";

/// A path, a content type and a body.
type Sent = (&'static str, &'static str, &'static str);

async fn retry_status(first: Sent, retry: Sent) -> u16 {
    let (client, runs) = serve(Version::HTTP_11, layer(), numbered).await;
    let send = async |(path, content_type, body): Sent| {
        client.send(post(path, "key").header("content-type", content_type), body).await.status
    };
    assert_eq!(send(first).await, 200);
    let status = send(retry).await;
    assert_eq!(runs.count(), 1);
    status
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_bytes_of_another_media_type_are_another_request() {
    for (one, other, body) in [
        ("text/plain", "text/csv", "a,b"),
        ("text/plain", FORM, "a=1"),
        ("text/plain", "text/plain; charset=utf-16", "ab"),
        ("application/json", "application/merge-patch+json", "{}"),
        ("application/json", "application/json; version=2", "{}"),
    ] {
        assert_eq!(retry_status(("/", one, body), ("/", other, body)).await, 422, "{other}");
        assert_eq!(retry_status(("/", other, body), ("/", one, body)).await, 422, "{other}");
    }
    for (one, other, body) in [
        ("text/csv; header=present", "Text/CSV;charset=\"UTF-8\" ; Header=present", "a,b"),
        ("text/csv", FORM, ""),
    ] {
        assert_eq!(retry_status(("/", one, body), ("/", other, body)).await, 200, "{other}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn forms_and_queries_are_compared_by_their_fields() {
    for (one, other, status) in [
        ("/?a=1&b=2", "/?b=2&a=1", 200),
        ("/?a=x+y&b=%7e", "/?%61=x%20y&b=~&", 200),
        ("/?a=1&b=0&a=2", "/?b=0&a=1&a=2", 200),
        ("/?a=1&a=2", "/?a=2&a=1", 422),
        ("/?a=x+y", "/?a=x%2By", 422),
        ("/?a=1&b=2", "/?a=1%26b=2", 422),
        ("/?a=%ff", "/?a=%fe", 422),
        ("/?i[][a]=1&i[][b]=2&i[][a]=3", "/?i[][a]=1&i[][a]=3&i[][b]=2", 422),
    ] {
        for (one, other) in [(one, other), (other, one)] {
            assert_eq!(retry_status((one, FORM, ""), (other, FORM, "")).await, status, "{one}");
            let forms = (("/", FORM, &one[2..]), ("/", FORM, &other[2..]));
            assert_eq!(retry_status(forms.0, forms.1).await, status, "{one}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nested_routers_of_axum_07_are_different_resources() {
    let resource = axum_07::Router::new().route("/pay", axum_07::routing::post(async || "paid"));
    let resource = resource.layer(layer());
    let router = axum_07::Router::new().nest("/a", resource.clone()).nest("/b", resource);
    for (path, status) in [("/a/pay", 200), ("/b/pay", 422), ("/a/pay", 200)] {
        let request = post(path, "key").body(axum_07::body::Body::empty()).unwrap();
        assert_eq!(router.clone().oneshot(request).await.unwrap().status(), status);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_nested_router_whose_whole_path_is_hidden_is_refused() {
    let hide = |mut request: Request| {
        request.extensions_mut().remove::<axum::extract::OriginalUri>();
        request
    };
    let runs = Runs::default();
    let resource = runs.router(numbered).layer(layer());
    let resource = resource.layer(tower::util::MapRequestLayer::new(hide));
    let client = listen(Version::HTTP_11, Router::new().nest("/a", resource)).await;
    client.send(post("/a/pay", "key"), "").await.assert_problem(500, "misconfigured");
    assert_eq!(runs.count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_with_a_format_1_fingerprint_still_replays() {
    let with_header = |parts: &http::request::Parts, body: &[u8]| {
        let default = onceward_http::request_fingerprint(parts, body);
        Fingerprint::builder().part(default.to_string()).part("a header").finish()
    };
    for (content_type, has_hook) in [(FORM, false), ("text/csv", false), (FORM, true)] {
        let parts = ["onceward-http 1", "POST", "/pay", "z=1&y=%7e", "bytes", "b=2&a=1"];
        let old = parts.iter().fold(Fingerprint::builder(), |all, part| all.part(part)).finish();
        let hooked = Fingerprint::builder().part(old.to_string()).part("a header").finish();
        let (elsewhere, store) = (Store::in_memory().unwrap(), Store::in_memory().unwrap());
        let claim =
            elsewhere.tenant("alice").unwrap().claim("key", [old, hooked][has_hook as usize]);
        let response = onceward_http::encode_response(&http::Response::new("old"));
        claimed(claim.await).complete(response).await.unwrap();
        let records = elsewhere.export(None).await.unwrap().records;
        store.import(records.into_iter().map(crate::support::as_format_1)).await.unwrap();

        let layer = layer_on(&store);
        let layer = if has_hook { layer.fingerprint(with_header) } else { layer };
        let (client, _) = serve(Version::HTTP_11, layer, numbered).await;
        let request = || post("/pay?z=1&y=%7e", "key").header("content-type", content_type);
        assert_eq!(client.send(request(), "b=2&a=1").await.body, "old");
        client.send(request(), "b=3&a=1").await.assert_problem(422, "key-reused");
    }
}
