//! The stores that are measured. One request claims a key and, if it was new, completes it.

pub mod ceiling;
#[cfg(feature = "peers")]
pub mod fjall;
pub mod onceward;
pub mod redb;
#[cfg(feature = "peers")]
pub mod redis;
#[cfg(feature = "rocksdb")]
pub mod rocksdb;
#[cfg(feature = "peers")]
pub mod sqlite;
#[cfg(feature = "peers")]
mod stripes;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::runtime::Runtime;

use crate::keys::Key;

pub type BlockingRequest<'a> = Box<dyn FnMut(&Key, &[u8]) + 'a>;

pub trait AsyncRequest: Send + Sync {
    fn send<'a>(&'a self, key: &'a Key, result: &'a [u8]) -> BoxFuture<'a, ()>;
}

pub trait Peer: Sync {
    fn for_thread(&self) -> BlockingRequest<'_>;

    fn for_tasks(&self, _runtime: &Runtime) -> Option<Arc<dyn AsyncRequest>> {
        None
    }

    /// Called between filling and measuring.
    fn settle(&self) {}
}

/// What a peer stores for an open claim: a state byte and a fingerprint.
const OPEN: [u8; 33] = [1; 33];

fn completed(result: &[u8]) -> Vec<u8> {
    [&[2; 33], result].concat()
}
