//! The `Idempotency-Key` header for actix-web, with the options and answers of `onceward-http`.
//!
//! ```
//! use actix_web::{App, HttpMessage, dev::Service, test, web};
//! use onceward_actix::{Idempotency, IdempotencyLayer};
//!
//! #[derive(Clone)]
//! struct Account(String);
//!
//! # actix_web::rt::System::new().block_on(async {
//! let store = onceward::Store::in_memory().unwrap();
//! let options = IdempotencyLayer::new(store, |parts| Some(parts.extensions.get::<Account>()?.0.clone()));
//! let app = App::new()
//!     .route("/charges", web::post().to(async || "charged"))
//!     .wrap(Idempotency::new(options).extension::<Account>())
//!     // Authentication is added last, and so runs first.
//!     .wrap_fn(|request, next| {
//!         request.extensions_mut().insert(Account("acct_42".into()));
//!         next.call(request)
//!     });
//!
//! let app = test::init_service(app).await;
//! let charge = || test::TestRequest::post().uri("/charges").insert_header(("Idempotency-Key", "k1"));
//! let first = test::call_service(&app, charge().to_request()).await;
//! let retry = test::call_service(&app, charge().to_request()).await;
//! assert!(!first.headers().contains_key("Idempotent-Replayed"));
//! assert!(retry.headers().contains_key("Idempotent-Replayed"));
//! # });
//! ```
//!
//! Make the options once, outside the closure of `HttpServer::new`, and clone them for each worker.
//! Hooks get the types of the [`http`] crate, which is newer than the one in actix-web.
//!
//! A handler finds its [`onceward::Attempt`] and its [`Completion`] with `web::ReqData`, and may put
//! a [`Disposition`] in its response's extensions. It runs to its end even if the client leaves.

mod convert;
mod middleware;

pub use convert::into_response;
pub use http;
pub use middleware::{Idempotency, IdempotencyService};
pub use onceward_http::{
    Body, Completion, Disposition, IdempotencyLayer, Problem, ProblemKind, encode_response,
    request_fingerprint,
};
