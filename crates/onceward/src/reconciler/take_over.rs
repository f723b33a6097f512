//! The reconciler's driver of the state machine, which sends one swap and never waits.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::rules::Takeover;
use onceward_core::{Caller, Fingerprint, Result, Swapped, TenantName};

use crate::claim::guard::Claim;
use crate::claim::pending::Todo;
use crate::claim::request::{ClaimOp, Options};
use crate::state::store::StoreState;

/// Makes the caller the owner of a decrypted abandoned record, unless that has changed since it was
/// listed.
pub(super) async fn take_over(
    store: &Arc<StoreState>,
    abandoned: Arc<onceward_core::Record>,
    lease: Option<Duration>,
    caller: Caller,
) -> Result<Option<Claim>> {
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
