//! A member as a [`Backend`]: each call goes to its own engine if it hosts, and otherwise to the host.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::time::Duration;

use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, Error, ErrorKind, IdHash, Page, Record, RecordId,
    Reply, Result, Scan, Seen, State, StoredFingerprint, Submitted, Swap, TableBackend, TenantName,
    Unfinished, Usage, Wait, codec, ready,
};
use onceward_engine::Engine;
use serde::de::DeserializeOwned;

use super::calls::answer;
use super::member::{Member, MemberState};
use super::wire::{Call, ToHost};
use crate::base::executor::delay;

/// A waiter whose watch was refused pauses this long, so that it does not spin.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

impl MemberState {
    #[inline]
    pub(super) fn engine(&self) -> Option<&Arc<Engine>> {
        self.link.hosted.get()
    }

    /// Sends the call now, and again to each new host until one has answered.
    pub(super) fn ask<T: DeserializeOwned + 'static>(self: &Arc<Self>, call: Call) -> Reply<T> {
        let state = self.clone();
        let send = move || match state.engine() {
            Some(engine) => {
                let answered = answer(engine, call.clone(), state.limits);
                Box::pin(async { answered.await.map(Some) })
            }
            None => state.link.call(|id| ToHost::Call(id, Cow::Borrowed(&call))).1,
        };
        let mut sent = send();
        Box::pin(async move {
            loop {
                match sent.await? {
                    Some(value) => return codec::decode(&value),
                    None => sent = send(),
                }
            }
        })
    }
}

impl Member {
    fn route<T: DeserializeOwned + 'static>(
        &self,
        on_engine: impl FnOnce(&Engine) -> Reply<T>,
        call: impl FnOnce() -> Call,
    ) -> Reply<T> {
        self.0.engine().map_or_else(|| self.0.ask(call()), |engine| on_engine(engine))
    }
}

/// What a host needs of an open claim to watch it. The caller's copy is decrypted, and stays here.
fn outline(held: &Record) -> Record {
    let (work, lease) =
        (Unfinished::foreign(held.version.token, None), held.held_until().since(held.written_at));
    let lease = matches!(held.state, State::Open { lease: Some(_), .. }).then_some(lease);
    let state = State::Open { work, claimed_at: None, lease };
    Record {
        id: held.id.clone(),
        fingerprint: StoredFingerprint::Unknown,
        state,
        extras: None,
        ..*held
    }
}

impl Backend for Member {
    #[inline]
    fn hash(&self, id: &RecordId) -> IdHash {
        self.0.identity.hash(id)
    }

    fn write(&self, swaps: &mut [Swap], caller: Caller, submitted: &mut dyn FnMut(Submitted)) {
        if let Some(engine) = self.0.engine().or_else(|| self.0.link.write(swaps, submitted)) {
            engine.write(swaps, caller, submitted);
        }
    }

    fn poll_durable(&self, wait: &mut Wait, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.engine().expect("only an engine gives tickets").poll_durable(wait, context)
    }

    fn room_for_batch(&self) -> Option<BoxFuture<()>> {
        self.0.engine().map_or_else(|| self.0.link.room_for_batch(), |it| it.room_for_batch())
    }

    fn load(&self, id: &RecordId, caller: Caller) -> Reply<Seen> {
        self.route(|engine| engine.load(id, caller), || Call::Load(id.clone()))
    }

    fn scan(&self, scan: Scan) -> Reply<Page> {
        self.route(|engine| engine.scan(scan.clone()), || Call::Scan(scan.clone()))
    }

    fn changed(&self, held: &Record) -> BoxFuture<()> {
        if let Some(engine) = self.0.engine() {
            return engine.changed(held);
        }
        let changed = self.0.ask::<()>(Call::Changed(outline(held).into()));
        Box::pin(async {
            if changed.await.is_err() {
                delay(PAUSE_AFTER_ERROR).await;
            }
        })
    }

    fn sweep(&self) -> Reply<u64> {
        self.route(Engine::sweep, || Call::Sweep)
    }

    fn usage(&self, tenant: &TenantName) -> Reply<Usage> {
        self.route(|engine| engine.usage(tenant), || Call::Usage(tenant.clone()))
    }

    fn usage_by_tenant(&self) -> Reply<Vec<(String, Usage)>> {
        self.route(Engine::usage_by_tenant, || Call::UsageByTenant)
    }

    fn stats(&self) -> Reply<BackendStats> {
        let (stats, state) = (self.route(Engine::stats, || Call::Stats), self.0.clone());
        Box::pin(async move {
            let stats = stats.await?;
            let (is_guest, host_changes) =
                (state.engine().is_none(), state.host_changes.load(SeqCst));
            Ok(BackendStats { is_guest, host_changes, ..stats })
        })
    }

    fn health(&self) -> Reply<()> {
        let (encrypts, state) = (self.0.ask(Call::Health), self.0.clone());
        Box::pin(async move { encrypts.await.map(|it| state.encrypts.store(it, SeqCst)) })
    }

    fn backup(&self, destination: &Path) -> Reply<u64> {
        // The host has a working directory of its own.
        match std::path::absolute(destination) {
            Ok(destination) => self.0.ask(Call::Backup(destination.into())),
            Err(error) => {
                let message = format!("cannot find {destination:?}: {error}");
                ready(Err(Error::new(ErrorKind::InvalidInput, message)))
            }
        }
    }

    fn close(&self) -> Reply<()> {
        self.begin_close()
    }

    fn encrypts(&self) -> bool {
        self.0.engine().map_or_else(|| self.0.encrypts.load(SeqCst), |engine| engine.encrypts())
    }

    fn tables(&self) -> Option<&dyn TableBackend> {
        Some(self)
    }
}
