//! One table of protocol cases for a tonic server, called by tonic's client and by Python's grpcio.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use onceward::Store;
use onceward_http::IdempotencyLayer;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

use crate::support::*;

const CHARGE: &str = "/test.Payments/Charge";
const UNPROTECTED: &str = "/test.Payments/Quote";
const PASSING: &str = "/test.Payments/Ping";
const ECHO: &str = "/test.Payments/Echo";

type Codec = ProstCodec<String, String>;

/// What tonic's generator would write, for methods whose messages are strings.
#[derive(Clone, Default)]
struct Payments(Arc<AtomicU32>);

impl tonic::server::NamedService for Payments {
    const NAME: &str = "test.Payments";
}

impl tower::Service<http::Request<tonic::body::Body>> for Payments {
    type Response = http::Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        let (mut grpc, run) =
            (tonic::server::Grpc::new(Codec::default()), self.0.fetch_add(1, SeqCst) + 1);
        Box::pin(async move {
            Ok(if request.uri().path() == ECHO {
                let echo = async |request: Request<Streaming<String>>| {
                    Ok(Response::new(request.into_inner()))
                };
                grpc.streaming(service_fn(echo), request).await
            } else {
                grpc.unary(service_fn(move |request| charge(run, request)), request).await
            })
        })
    }
}

/// The message says what it does.
async fn charge(run: u32, request: Request<String>) -> Result<Response<String>, Status> {
    let text = format!("run {run}");
    for step in request.get_ref().split(", ") {
        match step.split_once(' ').map(|(verb, number)| (verb, number.parse::<u16>().unwrap())) {
            Some(("sleep", ms)) => tokio::time::sleep(Duration::from_millis(ms.into())).await,
            Some(("status", code)) => return Err(Status::new(i32::from(code).into(), text)),
            Some(("panic", _)) => panic!("as the test asked"),
            _ => {}
        }
    }
    Ok(Response::new(text))
}

fn serve(options: fn(IdempotencyLayer) -> IdempotencyLayer) -> SocketAddr {
    serve_on(Store::in_memory().unwrap(), options)
}

fn serve_on(store: Store, options: fn(IdempotencyLayer) -> IdempotencyLayer) -> SocketAddr {
    let layer = IdempotencyLayer::new(store, |parts| {
        Some(parts.headers.get("account")?.to_str().ok()?.into())
    });
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = incoming.local_addr().unwrap();
    let mut server = Server::builder().layer(options(layer).grpc([CHARGE]).pass([PASSING, ECHO]));
    tokio::spawn(server.add_service(Payments::default()).serve_with_incoming(incoming));
    address
}

#[derive(Clone, serde::Serialize)]
struct Call {
    method: &'static str,
    metadata: Vec<(&'static str, &'static str)>,
    text: &'static str,
    timeout_ms: u64,
}

/// The code, the message or the status's text, whether it is a replay, and the problem's name.
type Ended = (i32, String, bool, Option<String>);

#[derive(Debug)]
enum Answer {
    Fresh(Code, &'static str),
    Replay(Code, &'static str),
    Refused(Code, &'static str),
    TimedOut,
}
use Answer::*;

type Case = (fn(IdempotencyLayer) -> IdempotencyLayer, Vec<(Call, Answer)>);

#[rustfmt::skip]
fn cases() -> Vec<Case> {
    let call = |text| Call { method: CHARGE, metadata: vec![("account", "alice"), ("idempotency-key", "key")], text, timeout_ms: 60_000 };
    let with = |metadata: &[_]| Call { metadata: metadata.into(), ..call("pay") };
    let (first, unknown) = (|| Fresh(Code::Ok, "run 1"), || Refused(Code::Unknown, "outcome-unknown"));
    let plain = |layer| layer;
    vec![
        (plain, vec![(call("pay"), first()), (call("pay"), Replay(Code::Ok, "run 1")), (call("other"), Refused(Code::FailedPrecondition, "key-reused"))]),
        (plain, vec![
            (with(&[("account", "alice")]), Refused(Code::InvalidArgument, "missing-key")),
            (with(&[("account", "alice"), ("idempotency-key", "a,%b")]), Refused(Code::InvalidArgument, "invalid-key")),
            (with(&[("idempotency-key", "key")]), Refused(Code::Unauthenticated, "no-tenant")),
            (call("pay"), first()),
            (with(&[("account", "bob"), ("idempotency-key", "key")]), Fresh(Code::Ok, "run 2")),
        ]),
        (plain, vec![
            (Call { method: UNPROTECTED, ..call("pay") }, Refused(Code::Internal, "misconfigured")),
            (Call { method: UNPROTECTED, ..with(&[]) }, first()),
            (Call { method: PASSING, ..call("pay") }, Fresh(Code::Ok, "run 2")),
            // This server has neither service, so that answer is its own.
            (Call { method: "/grpc.health.v1.Health/Check", ..call("pay") }, Fresh(Code::Unimplemented, "")),
            (Call { method: "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", ..call("pay") }, Fresh(Code::Unimplemented, "")),
        ]),
        (plain, vec![(call("status 5"), Fresh(Code::NotFound, "run 1")), (call("status 5"), Replay(Code::NotFound, "run 1"))]),
        (plain, vec![(call("status 12"), Fresh(Code::Unimplemented, "run 1")), (call("pay"), Fresh(Code::Ok, "run 2"))]),
        (plain, vec![(call("status 14"), Fresh(Code::Unavailable, "run 1")), (call("status 14"), unknown())]),
        (plain, vec![(call("sleep 5, status 16"), Fresh(Code::Unauthenticated, "run 1")), (call("sleep 5, status 16"), unknown())]),
        (plain, vec![(call("sleep 5, status 8"), Fresh(Code::ResourceExhausted, "run 1")), (call("sleep 5, status 8"), unknown())]),
        (plain, vec![(call("status 13"), Fresh(Code::Internal, "run 1")), (call("status 13"), Replay(Code::Internal, "run 1"))]),
        (|it| it.resume(), vec![(call("status 13"), Fresh(Code::Internal, "run 1")), (call("status 13"), Fresh(Code::Internal, "run 2"))]),
        (plain, vec![(call("sleep 5, status 14"), Fresh(Code::Unavailable, "run 1")), (call("sleep 5, status 14"), unknown())]),
        (plain, vec![(call("status 4"), Fresh(Code::DeadlineExceeded, "run 1")), (call("status 4"), unknown())]),
        (plain, vec![(call("panic 1"), unknown()), (call("panic 1"), unknown())]),
        (plain, vec![(Call { timeout_ms: 1000, ..call("sleep 60000") }, TimedOut), (call("sleep 60000"), Refused(Code::Aborted, "in-progress"))]),
        (|it| it.wait(HOUR), vec![(Call { timeout_ms: 1000, ..call("sleep 1500") }, TimedOut), (call("sleep 1500"), Replay(Code::Ok, "run 1"))]),
        (|it| it.max_request_bytes(3), vec![(call("pay"), Refused(Code::ResourceExhausted, "body-too-large"))]),
        (|it| it.max_response_bytes(3), vec![(call("pay"), first()), (call("pay"), Refused(Code::DataLoss, "response-not-stored"))]),
        (|it| it.store_headers([]), vec![(call("pay"), first()), (call("pay"), Replay(Code::Ok, "run 1"))]),
        (|it| it.fingerprint(|_, _| panic!()), vec![(call("pay"), Refused(Code::Internal, "hook-failed"))]),
    ]
}

async fn check_cases(mut send: impl AsyncFnMut(SocketAddr, Call) -> Ended) {
    for (number, (options, exchanges)) in cases().into_iter().enumerate() {
        let address = serve(options);
        for (call, expected) in exchanges {
            let ended = send(address, call).await;
            let got = (Code::from(ended.0), ended.1.as_str(), ended.2, ended.3.as_deref());
            let is_right = match expected {
                Fresh(code, text) => got == (code, text, false, None),
                Replay(code, text) => got == (code, text, true, None),
                Refused(code, name) => (got.0, got.3) == (code, Some(name)) && got.1.ends_with('.'),
                TimedOut => matches!(got.0, Code::DeadlineExceeded | Code::Cancelled),
            };
            assert!(is_right, "case {number}: {got:?} is not {expected:?}");
        }
    }
}

async fn connect(address: SocketAddr) -> tonic::client::Grpc<Channel> {
    let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect().await;
    let mut client = tonic::client::Grpc::new(channel.unwrap());
    client.ready().await.unwrap();
    client
}

#[tokio::test(flavor = "multi_thread")]
async fn tonics_client_gets_each_answer() {
    check_cases(async |address, call: Call| {
        let mut request = Request::new(call.text.to_owned());
        request.set_timeout(Duration::from_millis(call.timeout_ms));
        for (name, value) in call.metadata {
            request.metadata_mut().insert(name, value.parse().unwrap());
        }
        let ended = connect(address)
            .await
            .unary(request, call.method.parse().unwrap(), Codec::default())
            .await;
        let (code, text, metadata) = match &ended {
            Ok(response) => (Code::Ok, response.get_ref().as_str(), response.metadata()),
            Err(status) => (status.code(), status.message(), status.metadata()),
        };
        let problem = metadata.get("idempotency-problem").map(|name| name.to_str().unwrap().into());
        (code as i32, text.into(), metadata.contains_key("idempotent-replayed"), problem)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a Python with the grpcio package in ONCEWARD_GRPCIO_PYTHON"]
async fn grpcio_gets_each_answer() {
    let python =
        std::env::var("ONCEWARD_GRPCIO_PYTHON").expect("ONCEWARD_GRPCIO_PYTHON is not set");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/grpc_client.py");
    let mut client = Process::start(Command::new(python).arg(script).stdin(Stdio::piped()));
    let (mut calls, mut answers) =
        (client.0.stdin.take().unwrap(), BufReader::new(client.0.stdout.take().unwrap()).lines());
    check_cases(async |address: SocketAddr, call| {
        let mut call = serde_json::to_value(call).unwrap();
        call["address"] = address.to_string().into();
        writeln!(calls, "{call}").unwrap();
        serde_json::from_str(&answers.next().unwrap().unwrap()).unwrap()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_passes_through_while_it_is_still_open() {
    let mut request = Request::new(stream::iter(["hello".to_owned()]).chain(stream::pending()));
    request.metadata_mut().insert("idempotency-key", "key".parse().unwrap());
    let mut client = connect(serve(|layer| layer)).await;
    let echoes = client.streaming(request, ECHO.parse().unwrap(), Codec::default()).await;
    assert_eq!(echoes.unwrap().get_mut().message().await.unwrap().unwrap(), "hello");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_resolves_a_call_only_with_an_answer_that_a_client_can_read() {
    let directory = scratch();
    let address = serve_on(Store::builder().admin_socket(true).open(&directory).unwrap(), |it| it);
    let channel =
        Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap();
    let call = async |key: &str| {
        let (mut request, mut client) =
            (Request::new("status 4".to_owned()), tonic::client::Grpc::new(channel.clone()));
        request.metadata_mut().insert("account", "alice".parse().unwrap());
        request.metadata_mut().insert("idempotency-key", key.parse().unwrap());
        client.ready().await.unwrap();
        let answer = client.unary(request, CHARGE.parse().unwrap(), Codec::default()).await;
        answer.map(Response::into_inner).map_err(|it| (it.code(), it.message().to_owned()))
    };
    let resolve = |key: &str, outcome: &str, option: &str, result: &str| {
        tool([
            &"resolve",
            &directory.path(),
            &"alice",
            &key,
            &outcome,
            &option,
            &"--result",
            &result,
            &"-y",
            &"--json",
        ])
    };
    for key in ["paid", "declined"] {
        assert_eq!(call(key).await.unwrap_err().0, Code::DeadlineExceeded);
    }
    resolve("paid", "--complete", "--http-status=200", "ch_1").assert_failed(2, "--grpc-status");
    // In protobuf, this is the string "ch_1" as the first field.
    resolve("paid", "--complete", "--grpc-status=ok", "\n\x04ch_1").json();
    resolve("declined", "--fail", "--grpc-status=9", "100% für nichts").json();
    assert_eq!(call("paid").await, Ok("ch_1".into()));
    assert_eq!(call("declined").await, Err((Code::FailedPrecondition, "100% für nichts".into())));
}
