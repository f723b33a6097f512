//! A reconciler's two writes. Each expects the version that was listed, so one replica wins.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::rules::Takeover;
use onceward_core::{
    Caller, Expect, Fingerprint, Result, Swap, Swapped, TenantName, Version, Write, rules,
};

use crate::claim::guard::Claim;
use crate::claim::pending::Todo;
use crate::claim::request::{ClaimOp, Options};
use crate::codec::record::Record;
use crate::state::store::StoreState;

/// Makes the caller the owner of a decrypted record. It drives the state machine for one swap.
pub(super) async fn take_over(
    store: &Arc<StoreState>,
    listed: Record,
    lease: Option<Duration>,
    caller: Caller,
) -> Result<Option<Claim>> {
    let abandoned = listed.plain.unwrap_or(listed.inner);
    let tenant = TenantName::new(abandoned.id.tenant())?;
    // The key keeps its own fingerprint. It is also taken if the limit on keys was lowered since.
    let mut claim = ClaimOp::new(store, &tenant, &[], Fingerprint::of([]));
    claim.id = Ok(abandoned.id.clone());
    let options =
        Options { ttl: Some(store.ttl_after(&abandoned)?.into()), lease, wait: Duration::ZERO };
    let mut pending = claim.into_pending_with(options, Takeover::Always)?;
    pending.machine.reconcile(abandoned);
    pending.enter()?;
    let reply = store.swap(pending.swap(), caller).await;
    let is_refused = matches!(reply, Ok(Swapped::Refused(_)));
    match pending.advance(reply, false) {
        Todo::Answer(answer) if !is_refused => {
            pending.count(&answer);
            Ok(answer?.into_claim())
        }
        _ => Ok(None),
    }
}

/// Marks the record as given up, and returns it.
pub(super) async fn give_up(
    store: &StoreState,
    listed: Record,
    caller: Caller,
) -> Result<Option<Record>> {
    let (stored, now) = (&*listed.inner, listed.read_at);
    let abandoned = rules::lapse(stored, now).unwrap_or_else(|| stored.clone());
    let mut marked = abandoned.with_extras(|extras| extras.reconciled.is_given_up = true);
    marked.version = Version::first(store.mint_token_after(stored));
    let mark = Swap::new(Expect::Version(stored.version), Write::Restore(marked.clone()));
    let Swapped::Applied(_) = store.swap(mark, caller).await? else { return Ok(None) };
    store.counters.note_given_up(&marked.id);
    store.decrypted(Record::new(marked, now)).map(Some)
}
