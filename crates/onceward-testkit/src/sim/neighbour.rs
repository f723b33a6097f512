//! A third tenant, whose writes cost far more disk than their own bytes. The model does not follow
//! it. It only must never stop the store, or keep it from opening.

use onceward::{Error, ErrorKind, Outcome};

use super::Sim;
use crate::damage::finish;
use crate::fingerprint;

impl Sim {
    pub(super) fn neighbour_writes(&mut self) {
        self.settle_calls();
        let (tenant, key) = (self.store().tenant("neighbour").expect("valid"), self.fresh_bytes());
        let claim = tenant.claim(&key[..8], fingerprint());
        let done = match self.dice.below(8) {
            0 => finish(self.store(), tenant.purge()).map(drop),
            1..4 => finish(self.store(), claim.store_request([7; 6000])).map(|outcome| {
                if let Outcome::Claimed(claim) = outcome {
                    self.neighbours_claims.push(claim);
                }
            }),
            _ => {
                let rows: Vec<_> =
                    (0..20).map(|_| self.dice.below(1 << 16).to_le_bytes()).collect();
                let write = claim.atomically(move |transaction| {
                    rows.iter().try_for_each(|row| transaction.put("rows", row, [7; 300]))?;
                    Ok::<_, Error>("written")
                });
                finish(self.store(), write).map(drop)
            }
        };
        match done {
            Err(error) if error.kind() == ErrorKind::QuotaExceeded => {}
            Err(error) => {
                self.report.neighbour_refusals += u64::from(error.kind() == ErrorKind::StorageFull);
                self.expect_fault(&error);
            }
            Ok(()) => {}
        }
    }
}
