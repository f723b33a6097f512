//! The example `service` with one line changed, as `build.rs` writes it.

#[path = "../../crates/onceward-http/examples/service/account.rs"]
mod account;
#[path = "../../crates/onceward-http/examples/service/gateway.rs"]
mod gateway;

include!(concat!(env!("OUT_DIR"), "/service_on_postgres.rs"));
