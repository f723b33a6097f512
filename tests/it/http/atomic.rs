//! A handler that commits rows of an embedded store's tables together with its response.

use axum::Extension;
use axum::body::Body;
use http::StatusCode;
use onceward::{Error, ErrorKind, Status};
use onceward_http::Completion;

use super::client::post;
use super::*;

/// Adds a row for its run, and commits the response that the path asks for.
async fn book(run: u32, request: Request) -> Response {
    let completion = request.extensions().get::<Completion>().unwrap().clone();
    let path = request.uri().path().to_owned();
    let committed = completion.commit_with(move |tables| {
        tables.put("runs", run.to_string(), "")?;
        Ok(match &*path {
            "/declined" => (StatusCode::PAYMENT_REQUIRED, "declined").into_response(),
            "/large" => "x".repeat(101).into_response(),
            "/stream" => {
                Body::from_stream(futures_util::stream::pending::<Result<String, Error>>())
                    .into_response()
            }
            "/error" if run == 1 => return Err(Error::new(ErrorKind::Conflict, "try again")),
            _ => (StatusCode::CREATED, [("location", "/orders/1")], format!("run {run}"))
                .into_response(),
        })
    });
    match committed.await {
        Ok(response) => response.into_response(),
        Err(error) => {
            (StatusCode::INTERNAL_SERVER_ERROR, format!("{:?}", error.kind())).into_response()
        }
    }
}

async fn rows_and_status(store: &Store) -> (usize, Status) {
    let tenant = store.tenant("alice").unwrap();
    let rows = tenant.table("runs").range(.., 10).await.unwrap();
    (rows.len(), tenant.get("key").await.unwrap().unwrap().status())
}

#[tokio::test]
async fn the_rows_and_the_response_are_stored_together_and_replayed() {
    for (path, code, status) in [("/", 201, Status::Completed), ("/declined", 402, Status::Failed)]
    {
        let store = Store::in_memory().unwrap();
        let (client, runs) = serve(Version::HTTP_11, layer_on(&store), book).await;
        let first = client.send(post(path, "key"), "").await;
        first.assert_fresh(code);
        let retry = client.send(post(path, "key"), "").await;
        retry.assert_replays(&first);
        assert_eq!(retry.headers.get("location"), first.headers.get("location"));
        assert_eq!((runs.count(), rows_and_status(&store).await), (1, (1, status)));
    }
}

#[tokio::test]
async fn after_an_error_neither_is_stored_and_a_resumed_retry_commits_both() {
    for (path, kind) in
        [("/large", "TooLarge"), ("/stream", "InvalidInput"), ("/error", "Conflict")]
    {
        let store = Store::in_memory().unwrap();
        let layer = layer_on(&store).resume().max_response_bytes(100);
        let (client, _) = serve(Version::HTTP_11, layer, book).await;
        assert_eq!(client.send(post(path, "key"), "").await.body, kind);
        assert_eq!(rows_and_status(&store).await, (0, Status::Abandoned));
        if path == "/error" {
            client.send(post(path, "key"), "").await.assert_fresh(201);
            assert_eq!(rows_and_status(&store).await, (1, Status::Completed));
        }
    }
}

#[tokio::test]
async fn a_committed_response_outlasts_a_panic_and_cannot_be_committed_again() {
    let handler = async |Extension(completion): Extension<Completion>| -> &str {
        let commit = |body: &'static str| {
            completion.commit_with(move |_| Ok::<_, Error>(body.into_response()))
        };
        commit("first").await.unwrap();
        panic!("{:?}", commit("second").await.unwrap_err().kind());
    };
    let client = listen(Version::HTTP_11, Router::new().fallback(handler).layer(layer())).await;
    client.send(post("/", "key"), "").await.assert_problem(500, "outcome-unknown");
    let retry = client.send(post("/", "key"), "").await;
    assert!(retry.is_replay() && retry.body == "first");
}
