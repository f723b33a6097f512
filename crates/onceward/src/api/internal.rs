//! For onceward's own crates. **Not public API:** anything here may change in any release.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use onceward_engine::fs::Directory;
use onceward_engine::{Config, Engine};

#[cfg(unix)]
pub use crate::api::admin::Client;
pub use crate::api::admin::{
    NeededKey, Request, Response, Snapshot, TenantUsage, WireResolution, execute,
};
pub use crate::base::executor::postpone_yield;
pub use crate::claim::outcome::Answer;
#[cfg(unix)]
pub use crate::processes::presence::{ProcessInfo, live_processes};
#[cfg(unix)]
pub use crate::processes::wire::decode_untrusted;
use crate::reconciler::Reconciler;
pub use crate::records::import_rows::StoredRow;
use onceward_core::response::KEPT_REQUEST_MAGIC;
use onceward_core::rules::{Action, Conclusion, Takeover};
use onceward_core::{
    Backend, Caller, Clock, EncryptionMark, Error, ErrorKind, Fingerprint, Result, ResultForm, Swap,
};

use crate::api::builder::{Builder, random_process_id};
use crate::api::store::Store;
use crate::base::op::Op;
use crate::base::stats::Counted;
use crate::claim::guard::Claim;
use crate::claim::outcome::Outcome;
use crate::claim::request::ClaimOp;
use crate::claim::single::ClaimCall;
use crate::codec::record::Record;

/// The settings that a shared backend must honour itself.
#[derive(Clone, Copy, Debug)]
pub struct BackendSettings {
    /// The cap on the whole store.
    pub cap: onceward_core::Quota,
    /// Whether a missing store may be created.
    pub create: bool,
    /// Whether to sweep without being asked.
    pub background_sweep: bool,
    /// Whether to take the expiry off keys in doubt, which earlier formats gave them.
    pub keeps_doubts: bool,
    /// What to do about the mark that makes the store refuse clear text.
    pub encryption_mark: EncryptionMark,
    /// The most that a tenant's name and a key take together.
    pub id_bytes_max: usize,
}

/// Checks the settings for use with a shared backend.
pub fn backend_settings(builder: &Builder) -> Result<BackendSettings> {
    builder.settings()?;
    if builder.clock.is_some() {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "a shared backend runs on its server's clock",
        ));
    }
    Ok(BackendSettings {
        cap: builder.store_quota.0,
        create: builder.create,
        background_sweep: builder.background_sweep,
        keeps_doubts: builder.abandoned_ttl.is_none(),
        encryption_mark: builder.encryption_mark(),
        id_bytes_max: builder.limits.tenant + builder.limits.key,
    })
}

/// A store on a shared backend.
pub fn store_on(builder: &Builder, backend: Arc<dyn Backend>) -> Result<Store> {
    builder.store_on(backend, Arc::default(), random_process_id()?)
}

/// An embedded store in any directory, with the engine's own settings adjusted.
pub fn open_in(
    builder: &Builder,
    directory: &dyn Directory,
    adjust: impl FnOnce(&mut Config),
) -> Result<Store> {
    builder.open_in(directory, adjust)
}

/// The engine under an embedded store.
pub fn engine(store: &Store) -> Result<&Engine> {
    store.0.engine().map(|engine| &**engine)
}

/// The largest result that the store takes.
pub fn max_result_bytes(store: &Store) -> usize {
    store.0.settings.limits.result
}

/// Claims for the HTTP layer. `format_1` gives the fingerprint that the request had in format 1. It
/// reads the whole body again, so it is called only after a mismatch with a record of that format.
pub async fn claim(
    op: ClaimOp,
    (form, takeover): (ResultForm, Takeover),
    label: impl FnOnce() -> String,
    format_1: impl FnOnce() -> Fingerprint,
) -> Result<Answer> {
    let mut driver = op.made_by(form, label).into_driver(Caller::Async, takeover)?;
    let mut answer = poll_fn(|context| driver.poll(context)).await;
    if matches!(&answer, Ok(Answer::Outcome(Outcome::Mismatch(it))) if it.may_be_format_1) {
        driver.pending.machine.request.format_1_fingerprint = Some(format_1());
        answer = poll_fn(|context| driver.poll(context)).await;
    }
    driver.pending.count(&answer);
    drop(driver);
    ClaimCall::answered(answer, Caller::Async).await
}

/// Whether the HTTP layer's reconciler will still take this key.
pub fn awaits_reconciler(record: &Record) -> bool {
    record.awaits_layers_reconciler()
}

/// Whether that reconciler will take the key once the claim has ended so.
pub fn leaves_to_reconciler(claim: &Claim, conclusion: Conclusion) -> bool {
    let claimed = &claim.ownership().claimed;
    let stays_in_doubt = match conclusion {
        Conclusion::Completed | Conclusion::Failed => false,
        Conclusion::InDoubt => true,
        Conclusion::Released | Conclusion::TurnedAway => {
            claimed.unfinished().is_some_and(|work| work.follows_doubt)
        }
    };
    stays_in_doubt
        && claimed.request().is_some_and(|request| request.starts_with(KEPT_REQUEST_MAGIC))
        && !claimed.reconciled().is_given_up
}

/// Has a claim count against the reconciler's concurrency only for so long.
pub fn count_claims_only_for(mut reconciler: Reconciler, time: Duration) -> Reconciler {
    reconciler.counted_time_max = time;
    reconciler
}

/// Whether the claim's key has steps, and its handler has gone through all that earlier attempts made.
pub fn has_replayed_steps(claim: &Claim) -> bool {
    claim.ownership().has_replayed_steps()
}

/// Whether a step of the claim's key has begun whose outcome is unknown.
pub fn has_open_step(claim: &Claim) -> bool {
    claim.ownership().has_open_step()
}

/// Whether the claim's key has a recovery point, a step or a stored request.
pub fn is_resumable(claim: &Claim) -> bool {
    claim.ownership().is_resumable()
}

/// Ends a claim whose request was turned away.
pub fn turn_away(claim: Claim) -> Op<()> {
    let ttl = claim.ownership().ttl();
    claim.end(Action::TurnAway(ttl))
}

/// For the tool, whose keys must not make a store encrypt that it only looks at or mends.
pub fn leaving_encryption_mark(mut builder: Builder) -> Builder {
    builder.encryption_mark = Some(EncryptionMark::Leave);
    builder
}

/// Has steps wait on this clock, so that a simulation is repeatable.
pub fn with_timer(mut builder: Builder, timer: Arc<dyn Clock>) -> Builder {
    *builder.timer.0 = timer;
    builder
}

/// Decrypts a record that was read through the admin socket or [`execute`].
pub fn decrypt(builder: &Builder, snapshot: Snapshot) -> Result<Record> {
    let record = Record::from(snapshot);
    let plain = builder.keys()?.decrypt(record.inner.clone())?;
    Ok(Record { plain: Some(plain), ..record })
}

/// Counts a request that runs without a claim.
pub fn count_unprotected(store: &Store) {
    store.0.counters.count(Counted::Unprotected);
}

/// Whether both are handles of one open store.
pub fn is_same_store(one: &Store, other: &Store) -> bool {
    Arc::ptr_eq(&one.0, &other.0)
}

/// The opening that owns the claim.
pub fn process_of(claim: &Claim) -> onceward_core::ProcessId {
    claim.ownership().claimed.version.token.process()
}

/// The backend that the claim was made on.
pub fn backend(claim: &Claim) -> &dyn Backend {
    &*claim.ownership().store.backend
}

/// The swap that completes the claim, for the caller to run in a transaction of its own. The claim
/// stays armed, so that it is abandoned unless the transaction commits.
pub fn completion(claim: &Claim, result: &[u8]) -> Result<Swap> {
    Ok(claim.ownership().encrypted_last_swap(claim.result_action(result, Action::Complete)?))
}

/// The error for a claim whose write was refused.
pub fn lost(claim: &Claim) -> Error {
    claim.ownership().lost()
}

/// An operation that runs `work`.
pub fn op<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Op<T> {
    Op::new(|_| work)
}

/// Runs a future on this thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    crate::base::executor::block_on(future)
}
