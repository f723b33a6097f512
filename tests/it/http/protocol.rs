//! One table of protocol cases, for every HTTP framework.

use std::time::Duration;

use http::{HeaderName, header, request};
use onceward::{Error, ErrorKind, ManualClock, Quota, internal};

use super::client::{Reply, anonymous, post};
use super::frameworks::Framework;
use super::*;
use crate::support::eventually;

const FRAMEWORKS: [Framework; 2] = [Framework::Axum, Framework::Actix];

enum Answer {
    /// The handler's response, with this status and a body that starts so.
    Fresh(u16, &'static str),
    Replay(u16, &'static str),
    Refused(u16, &'static str),
}
use Answer::*;

struct Case {
    name: &'static str,
    options: fn(IdempotencyLayer) -> IdempotencyLayer,
    exchanges: Vec<(request::Builder, &'static str, Answer)>,
}

fn case<const N: usize>(
    name: &'static str,
    options: fn(IdempotencyLayer) -> IdempotencyLayer,
    exchanges: [(request::Builder, &'static str, Answer); N],
) -> Case {
    Case { name, options, exchanges: exchanges.into() }
}

fn to(path: &str) -> request::Builder {
    post(path, "key")
}

fn keyless() -> request::Builder {
    http::Request::post("/").header("authorization", "Bearer sk_alice")
}

fn typed(media_type: &str) -> request::Builder {
    to("/").header("content-type", media_type)
}

fn webhook(_: IdempotencyLayer) -> IdempotencyLayer {
    IdempotencyLayer::webhook(Store::in_memory().unwrap(), "sender")
}

#[rustfmt::skip]
fn cases() -> Vec<Case> {
    let (json, form) = (|| typed("application/json"), || typed("application/x-www-form-urlencoded"));
    let multipart = || typed("multipart/form-data; boundary=x");
    let event = |path: &str| http::Request::post(path).header("webhook-id", "msg_1");
    let (reused, unknown) = (|| Refused(422, "key-reused"), || Refused(500, "outcome-unknown"));
    let (first, again, broken) = (|| Fresh(200, "run 1"), || Replay(200, "run 1"), || Refused(500, "hook-failed"));
    let plain = |layer| layer;
    vec![
        case("a retry replays", plain, [(to("/"), "pay", Fresh(200, "run 1, attempt 1: pay")), (to("/"), "pay", again())]),
        case("another request", plain, [
            (to("/?a=1&b=2"), "", first()), (to("/?b=2&a=1"), "", again()), (to("/?a=2"), "", reused()),
            (to("/other?a=1&b=2"), "", reused()), (to("/?a=1&b=2"), "body", reused()),
        ]),
        case("keys and tenants", plain, [
            (keyless(), "", Refused(400, "missing-key")), (post("/", "a,b"), "", Refused(400, "invalid-key")),
            (to("/").header("idempotency-key", "key"), "", Refused(400, "invalid-key")),
            (anonymous("/", "key"), "", Refused(401, "no-tenant")), (to("/"), "", first()),
            (anonymous("/", "key").header("authorization", "Bearer sk_bob"), "", Fresh(200, "run 2")),
        ]),
        case("a GET passes", plain, [(to("/").method("GET"), "a", Fresh(200, "run 1, attempt 0: a")), (to("/").method("GET"), "", Fresh(200, "run 2"))]),
        case("a PUT honours a key", plain, [(to("/").method("PUT"), "", first()), (to("/").method("PUT"), "", again()), (keyless().method("PUT"), "", Fresh(200, "run 2, attempt 0"))]),
        case("a DELETE honours a key", plain, [(to("/").method("DELETE"), "", first()), (to("/").method("DELETE"), "", again()), (keyless().method("DELETE"), "", Fresh(200, "run 2, attempt 0"))]),
        case("an optional key", |it| it.key_optional(), [(keyless(), "", first()), (keyless(), "", Fresh(200, "run 2"))]),
        case("a refusal replays", plain, [(to("/status/402"), "", Fresh(402, "run 1")), (to("/status/402"), "", Replay(402, "run 1"))]),
        case("a 405 releases", plain, [(to("/status/405"), "", Fresh(405, "run 1")), (to("/"), "", Fresh(200, "run 2, attempt 1"))]),
        case("a 429 is turned away", plain, [(to("/status/429"), "", Fresh(429, "run 1")), (to("/status/429"), "", unknown())]),
        case("a 429 after a wait", plain, [(to("/passed-on/429"), "", Fresh(429, "run 1")), (to("/passed-on/429"), "", unknown())]),
        case("a 307 after a wait", plain, [(to("/passed-on/307"), "", Fresh(307, "run 1")), (to("/passed-on/307"), "", unknown())]),
        case("a handler releases", plain, [(to("/released"), "", Fresh(400, "run 1")), (to("/"), "", Fresh(200, "run 2"))]),
        case("a 504 is in doubt", plain, [(to("/status/504"), "", Fresh(504, "run 1")), (to("/status/504"), "", unknown())]),
        case("a panic is in doubt", plain, [(to("/panic-once"), "", unknown()), (to("/panic-once"), "", unknown())]),
        case("resuming", |it| it.resume(), [(to("/panic-once"), "", unknown()), (to("/panic-once"), "", Fresh(200, "run 2, attempt 2"))]),
        case("a commit", plain, [(to("/commit"), "", first()), (to("/commit"), "", again())]),
        case("a large request", |it| it.max_request_bytes(3), [(to("/"), "four", Refused(413, "body-too-large")), (to("/"), "one", first())]),
        case("a large response", |it| it.max_response_bytes(3), [(to("/"), "", first()), (to("/"), "", Refused(500, "response-not-stored"))]),
        case("a key in the body", |it| it.key_from(|_, body| Ok(Some(str::from_utf8(body)?.into()).filter(|it| it != "none"))), [
            (keyless(), "évt 1", first()), (keyless(), "évt 1", again()), (keyless(), "evt 2", Fresh(200, "run 2, attempt 1: evt 2")),
            (keyless(), "none", Refused(400, "missing-key")), (keyless(), "", Refused(400, "invalid-key")),
        ]),
        case("an optional key in the query", |it| it.key_from(|parts, _| Ok(parts.uri.query().map(Into::into))).key_optional(), [
            (keyless(), "a", Fresh(200, "run 1, attempt 0: a")), (keyless().uri("/?k"), "", Fresh(200, "run 2")), (keyless().uri("/?k"), "", Replay(200, "run 2")),
        ]),
        case("fields left out of JSON", |it| it.fingerprint_without(["/meta/sent_at", "/items/*/a~1b"]), [
            (json(), r#"{"meta":{"sent_at":1},"items":[{"a/b":1}],"sent_at":1}"#, first()),
            (json(), r#"{"meta":{},"items":[{"a/b":[2]}],"sent_at":1}"#, again()),
            (json(), r#"{"meta":{"sent_at":1},"items":[{"a/b":1}],"sent_at":2}"#, reused()),
            (json(), r#"{"meta":{"sent_at":1},"items":[{"a/b":1},{}],"sent_at":1}"#, reused()),
        ]),
        case("fields left out of a form", |it| it.fingerprint_without(["/meta/sent_at"]), [
            (form(), "amount=1&meta[sent_at]=1", first()), (form(), "meta%5Bsent_at%5D=2&amount=1", again()), (form(), "amount=1&meta[note]=a", reused()),
        ]),
        case("chosen fields of JSON", |it| it.fingerprint_only(["/charge/amount"]), [
            (json(), r#"{"charge":{"amount":{"cents":1},"note":1}}"#, first()), (json(), r#"{"charge":{"amount":{"cents":1}},"try":2}"#, again()),
            (json(), r#"{"charge":{"amount":{"cents":2}}}"#, reused()), (json(), "not JSON", reused()),
        ]),
        case("chosen fields of a multipart form", |it| it.fingerprint_only(["/a"]), [
            (multipart(), "--x\r\ncontent-disposition: form-data; name=a\r\n\r\n1\r\n--x--", first()),
            (multipart(), "--x\r\ncontent-disposition: form-data; name=a\r\n\r\n1\r\n--x\r\ncontent-disposition: form-data; name=b\r\n\r\n1\r\n--x--", again()),
            (multipart(), "--x\r\ncontent-disposition: form-data; name=a\r\n\r\n2\r\n--x--", reused()),
        ]),
        case("a field that is no pointer", |it| it.fingerprint_only(["charge.amount"]), [(json(), "{}", Refused(500, "misconfigured"))]),
        case("counted headers", |it| it.fingerprint_headers([header::HOST, header::FROM]), [
            (to("/").header("host", "a.test"), "", first()), (to("/").header("host", "A.test").header("x-other", "1"), "", again()),
            (to("/").header("host", "b.test"), "", reused()), (to("/").header("host", "a.test").header("from", ""), "", reused()),
        ]),
        case("redaction", |it| it.redact(|it| { *it.body_mut() = "gone".into(); Ok(()) }), [(to("/"), "", first()), (to("/"), "", Replay(200, "gone"))]),
        case("redaction of a commit", |it| it.redact(|it| { *it.body_mut() = "gone".into(); Ok(()) }), [(to("/commit"), "", first()), (to("/commit"), "", Replay(200, "gone"))]),
        case("own errors", |it| it.render_problems(|problem, it| { *it.status_mut() = 418.try_into().unwrap(); *it.body_mut() = problem.kind().code().into() }), [
            (keyless(), "", Fresh(418, "missing-key")),
        ]),
        case("a webhook after a 500", webhook, [
            (event("/status-once/500"), "try 1", Fresh(500, "run 1")), (event("/status-once/500?try=2"), "try 2", Fresh(200, "run 2, attempt 2")),
            (event("/status-once/500"), "try 3", Replay(200, "run 2")), (event("/other"), "", reused()),
        ]),
        case("a webhook after a 400", webhook, [(event("/status-once/400"), "", Fresh(400, "run 1")), (event("/status-once/400"), "", Fresh(200, "run 2"))]),
        case("a webhook after a panic", webhook, [(event("/panic-once"), "", unknown()), (event("/panic-once"), "", unknown())]),
        case("a webhook that resumes", |it| webhook(it).resume(), [(event("/panic-once"), "", unknown()), (event("/panic-once"), "", Fresh(200, "run 2, attempt 2"))]),
        case("a webhook at a wrong path", webhook, [(event("/status/404"), "", Fresh(404, "run 1")), (event("/"), "", Fresh(200, "run 2, attempt 1"))]),
        case("a webhook at another's path", webhook, [(event("/passed-on/400"), "", Fresh(400, "run 1")), (event("/"), "", Fresh(200, "run 2"))]),
        case("a webhook from Svix", webhook, [
            (keyless().header("svix-id", "msg_1"), "", first()), (event("/"), "", again()),
            (event("/").header("svix-id", "msg_2"), "", Refused(400, "invalid-key")),
        ]),
        case("a webhook with a large response", |it| webhook(it).max_response_bytes(3), [(event("/"), "", first()), (event("/"), "", Replay(200, ""))]),
        case("a key hook that fails", |it| it.key_from(|_, _| Err("no".into())), [(to("/"), "", broken())]),
        case("a key hook that panics", |it| it.key_from(|_, _| panic!()), [(to("/"), "", broken())]),
        case("a tenant hook that panics", |_| IdempotencyLayer::new(Store::in_memory().unwrap(), |_| panic!()), [(to("/"), "", broken())]),
        case("an optional-key hook that panics", |it| it.key_optional_if(|_| panic!()), [(keyless(), "", broken())]),
        case("a fingerprint hook that panics", |it| it.fingerprint(|_, _| panic!()), [(to("/"), "", broken())]),
        case("a renderer that panics", |it| it.render_problems(|_, _| panic!()), [
            (keyless(), "", broken()), (to("/panic-once"), "", unknown()),
        ]),
        case("a classifier that panics", |it| it.classify(|_| panic!()), [(to("/"), "", unknown()), (to("/"), "", unknown())]),
        case("a redaction that fails", |it| it.redact(|_| Err("no".into())), [(to("/"), "", unknown()), (to("/"), "", unknown())]),
        case("a redaction that fails, and resuming", |it| it.redact(|_| Err("no".into())).resume(), [(to("/"), "", unknown()), (to("/"), "", Refused(500, "response-not-stored"))]),
        case("a redaction that panics", |it| it.redact(|_| panic!()), [(to("/"), "", unknown()), (to("/"), "", unknown())]),
    ]
}

fn matches(reply: &Reply, expected: &Answer) -> bool {
    match *expected {
        Fresh(status, start) | Replay(status, start) => {
            (reply.status, reply.is_replay()) == (status, matches!(expected, Replay(..)))
                && reply.body.starts_with(start.as_bytes())
        }
        Refused(status, name) => reply.status == status && reply.is_problem(name),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_framework_gives_each_case_the_same_answers() {
    for framework in FRAMEWORKS {
        for Case { name, options, exchanges } in cases() {
            let (client, runs) = framework.serve(options(layer()), None).await;
            for (step, (request, body, expected)) in exchanges.into_iter().enumerate() {
                let (runs_before, reply) = (runs.count(), client.send(request, body).await);
                assert!(
                    matches(&reply, &expected),
                    "{framework:?}, {name}, step {step}: {reply:?}"
                );
                // Only the first request of a case can run the handler and be refused all the same.
                let may_run = matches!(expected, Fresh(..))
                    || reply.is_problem("outcome-unknown") && runs_before == 0;
                assert!(
                    may_run || runs.count() == runs_before,
                    "{framework:?}, {name}, step {step}"
                );
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn headers_are_replayed_chosen_and_dropped() {
    let trace = || [HeaderName::from_static("x-trace")];
    for framework in FRAMEWORKS {
        for (layer, expected) in [
            (layer(), "content-type location x-trace x-trace"),
            (layer().drop_headers(trace()).replay_cookies(), "content-type location set-cookie"),
            (layer().store_headers(trace()), "content-type x-trace x-trace"),
        ] {
            let (client, _) = framework.serve(layer, None).await;
            let names = |reply: Reply| {
                let names = reply.headers.iter().map(|(name, _)| name.as_str());
                let added = ["content-length", "date", "idempotent-replayed"];
                let mut names: Vec<_> = names.filter(|name| !added.contains(name)).collect();
                names.sort();
                names.join(" ")
            };
            let all = "content-type location set-cookie x-trace x-trace";
            assert_eq!(names(client.send(to("/"), "").await), all);
            assert_eq!(names(client.send(to("/"), "").await), expected, "{framework:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_after_grows_with_the_work_and_problems_say_whether_a_retry_helps() {
    for framework in FRAMEWORKS {
        let clock = ManualClock::new();
        let store = Store::builder().clock(clock.clone()).store_quota(Quota::new().keys(1));
        let (client, runs) = framework.serve(layer_on(&store.in_memory().unwrap()), None).await;
        let _running = tokio::spawn(client.try_send(to("/sleep/60000"), ""));
        eventually(|| runs.count() == 1);
        for (seconds_later, retry_after) in [(0, "1"), (20, "10"), (3600, "60")] {
            clock.advance(Duration::from_secs(seconds_later));
            let busy = client.send(to("/sleep/60000"), "").await;
            busy.assert_problem(409, "in-progress");
            assert_eq!(busy.headers["retry-after"], retry_after);
            assert_eq!(busy.json()["retryable"], true);
        }
        assert_eq!(client.send(to("/other"), "").await.json()["retryable"], false);
        assert_eq!(client.send(post("/", "new"), "").await.json()["retryable"], true);
    }
}

/// Amazon SNS delivers again only after a 5xx or a 429.
#[tokio::test(flavor = "multi_thread")]
async fn a_delivery_of_an_event_in_progress_is_asked_to_come_again() {
    for framework in FRAMEWORKS {
        let (client, runs) = framework.serve(webhook(layer()), None).await;
        let event = || http::Request::post("/sleep/60000").header("webhook-id", "msg_1");
        let _running = tokio::spawn(client.try_send(event(), ""));
        eventually(|| runs.count() == 1);
        client.send(event(), "").await.assert_problem(503, "in-progress");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_whose_client_has_left_goes_on_and_counts_against_the_limit() {
    for framework in FRAMEWORKS {
        let layer = layer().max_background_bytes(1).wait(Duration::from_secs(60));
        let (client, runs) = framework.serve(layer, None).await;
        let leaving = tokio::spawn(client.try_send(to("/sleep/3000"), ""));
        eventually(|| runs.count() == 1);
        leaving.abort();
        for key in 0.. {
            if client.send(post("/", &key.to_string()), "").await.is_problem("overloaded") {
                break;
            }
            assert!(key < 1000, "{framework:?}");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert!(matches(&client.send(to("/sleep/3000"), "").await, &Replay(200, "run 1")));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nested_layers_share_a_claim_or_keep_their_prefixes_apart_or_are_refused() {
    for framework in FRAMEWORKS {
        let store = Store::in_memory().unwrap();
        let options = layer_on(&store);
        for (key, inner, expected) in [
            ("same", options.clone(), Fresh(200, "run 1, attempt 1")),
            ("apart", options.clone().key_prefix("mail"), Fresh(200, "run 1, attempt 1")),
            (
                "unlike",
                options.clone().drop_headers([header::LOCATION]),
                Refused(500, "misconfigured"),
            ),
        ] {
            let (client, _) = framework.serve(inner, Some(options.clone())).await;
            let reply = client.send(post("/", key), "").await;
            assert!(matches(&reply, &expected), "{framework:?}, {key}: {reply:?}");
        }
        let keys = store.export(None).await.unwrap().records;
        let mut keys: Vec<_> =
            keys.iter().map(|record| record.key().escape_ascii().to_string()).collect();
        keys.sort();
        assert_eq!(keys, ["apart", "mail:apart", "same"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_route_that_chose_it_runs_unprotected_and_only_while_the_store_is_down() {
    for framework in FRAMEWORKS {
        let store = Store::builder().store_quota(Quota::new().keys(1)).in_memory().unwrap();
        let layer = layer_on(&store).run_unprotected_if(|parts| match parts.uri.path() {
            "/broken" => panic!(),
            path => path == "/likes",
        });
        let (client, runs) = framework.serve(layer, None).await;
        let is_marked = |reply: &Reply| reply.headers.contains_key("idempotency-unprotected");
        assert!(!is_marked(&client.send(to("/likes"), "").await));
        client.send(post("/likes", "new"), "").await.assert_problem(429, "quota-exceeded");

        internal::engine(&store).unwrap().stop(Error::new(ErrorKind::Io, "the disk is gone"));
        let unprotected = client.send(post("/likes", "new"), "a").await;
        assert!(
            is_marked(&unprotected) && matches(&unprotected, &Fresh(200, "run 2, attempt 0: a"))
        );
        client.send(post("/charges", "new"), "").await.assert_problem(503, "store-unavailable");
        client.send(post("/broken", "new"), "").await.assert_problem(500, "hook-failed");
        assert_eq!((runs.count(), store.stats().await.unwrap().unprotected), (2, 1));
    }
}
