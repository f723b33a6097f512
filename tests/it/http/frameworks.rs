//! One handler, served by axum and by actix-web.

use std::time::Duration;

use actix_web::{App, HttpMessage, HttpRequest, HttpResponse, HttpServer, web};
use bytes::Bytes;
use http_body_util::BodyExt;
use onceward::Attempt;
use onceward_http::{Completion, Disposition};

use super::*;

#[derive(Clone, Copy, Debug)]
pub(super) enum Framework {
    Axum,
    Actix,
}

/// The path says what it does. Its body tells the run, the attempt and the request's body.
async fn handle(
    run: u32,
    path: &str,
    claim: Option<(Attempt, Completion)>,
    body: Bytes,
) -> http::Response<Bytes> {
    let attempt = claim.as_ref().map_or(0, |(attempt, _)| attempt.number());
    let text = format!("run {run}, attempt {attempt}: {}", body.escape_ascii());
    let mut response = http::Response::builder()
        .header("content-type", "text/plain")
        .header("location", "/orders/1")
        .header("x-trace", "a")
        .header("x-trace", "b")
        .header("set-cookie", "session=1");
    match path.split('/').collect::<Vec<_>>()[1..] {
        ["status", status] => response = response.status(status),
        ["passed-on", status] => {
            tokio::time::sleep(Duration::from_millis(1)).await;
            response = response.status(status);
        }
        ["status-once", status] if run == 1 => response = response.status(status),
        ["released"] => response = response.status(400).extension(Disposition::Release),
        ["panic-once"] if run == 1 => panic!("as the test asked"),
        ["sleep", ms] => tokio::time::sleep(Duration::from_millis(ms.parse().unwrap())).await,
        ["commit"] => {
            let (_, completion) = claim.unwrap();
            let committed =
                completion.commit_with(|_| Ok::<_, onceward::Error>(text.into_response()));
            let (parts, body) = committed.await.unwrap().into_parts();
            return http::Response::from_parts(parts, body.collect().await.unwrap().to_bytes());
        }
        _ => {}
    }
    response.body(text.into()).unwrap()
}

async fn in_axum(run: u32, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    let claim = parts.extensions.remove().zip(parts.extensions.remove());
    let body = body.collect().await.unwrap().to_bytes();
    handle(run, parts.uri.path(), claim, body).await.map(Into::into)
}

async fn in_actix(runs: web::Data<Runs>, request: HttpRequest, body: Bytes) -> HttpResponse {
    let claim = request.extensions().get().cloned().zip(request.extensions().get().cloned());
    let response = handle(runs.0.fetch_add(1, SeqCst) + 1, request.path(), claim, body).await;
    onceward_actix::into_response(response.map(Into::into))
}

impl Framework {
    /// Serves the handler under two layers, the first of which is the inner one.
    pub(super) async fn serve(
        self,
        layer: IdempotencyLayer,
        outer: Option<IdempotencyLayer>,
    ) -> (Client, Runs) {
        let outer = outer.unwrap_or_else(|| super::layer().methods([]));
        let runs = Runs::default();
        if let Self::Axum = self {
            return (
                listen(Version::HTTP_11, runs.router(in_axum).layer(layer).layer(outer)).await,
                runs,
            );
        }
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let client = Client { address: listener.local_addr().unwrap(), version: Version::HTTP_11 };
        let data = web::Data::new(runs.clone());
        let app = move || {
            let [inner, outer] =
                [&layer, &outer].map(|it| onceward_actix::Idempotency::new(it.clone()));
            App::new()
                .app_data(data.clone())
                .default_service(web::to(in_actix))
                .wrap(inner)
                .wrap(outer)
        };
        // With this option, actix-web drops a request whose client has left.
        let server = HttpServer::new(app).workers(1).disable_signals().h1_allow_half_closed(false);
        tokio::spawn(server.listen(listener).unwrap().run());
        (client, runs)
    }
}
