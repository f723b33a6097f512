use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use onceward::{Builder, Fingerprint, Outcome, Store, Tenant};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::{AsyncRequest, BlockingRequest, Peer};
use crate::keys::{Key, Ttls};

#[derive(Clone)]
pub struct Onceward {
    pub store: Store,
    pub tenant: Tenant,
    fingerprint: Fingerprint,
    /// Gives about one key in 100 this TTL.
    pub rare_ttl: Option<Duration>,
    pub ttls: Ttls,
    _directory: Option<Arc<TempDir>>,
}

impl Onceward {
    pub fn new(builder: Builder) -> Self {
        let directory = crate::scratch();
        let peer = Self::on(builder.open(&directory).expect("a store"));
        Self { _directory: Some(Arc::new(directory)), ..peer }
    }

    pub fn on(store: Store) -> Self {
        let tenant = store.tenant("bench").expect("a valid name");
        Self {
            store,
            tenant,
            fingerprint: Fingerprint::of("request"),
            rare_ttl: None,
            ttls: Ttls::Day,
            _directory: None,
        }
    }

    fn claim(&self, key: &Key) -> onceward::ClaimOp {
        let claim = self.tenant.claim(key, self.fingerprint);
        match self.rare_ttl {
            Some(ttl) if key[..3] < b"029"[..] => claim.ttl(ttl),
            _ if self.ttls == Ttls::Day => claim,
            _ => claim.ttl(self.ttls.of(key)),
        }
    }
}

impl Peer for Onceward {
    fn for_thread(&self) -> BlockingRequest<'_> {
        Box::new(|key, result| {
            if let Outcome::Claimed(claim) = self.claim(key).blocking().expect("a claim") {
                claim.complete(result).blocking().expect("a completion");
            }
        })
    }

    fn for_tasks(&self, _: &Runtime) -> Option<Arc<dyn AsyncRequest>> {
        Some(Arc::new(self.clone()))
    }

    /// A sweep also moves everything to the archive.
    fn settle(&self) {
        self.store.sweep().blocking().expect("a sweep");
    }
}

impl AsyncRequest for Onceward {
    fn send<'a>(&'a self, key: &'a Key, result: &'a [u8]) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            if let Outcome::Claimed(claim) = self.claim(key).await.expect("a claim") {
                claim.complete(result).await.expect("a completion");
            }
        })
    }
}
