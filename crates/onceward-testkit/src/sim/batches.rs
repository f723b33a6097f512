//! Calls that make several steps: batches, the atomic call, forgetting and erasing.
//!
//! The model takes each at one moment, so no other call falls between its steps. Faults and crashes do.

use onceward::{Atomic, Error, ErrorKind, Outcome, Result, Status};
use onceward_core::ready;
use onceward_engine::Task;

use super::Sim;
use super::calls::{Call, Holder, Kind, increment};
use crate::damage::finish;
use crate::model::{Ask, Deed, Heard};

fn may_have_added_a_key(outcome: &Result<Outcome>) -> bool {
    outcome.as_ref().map_or_else(Error::may_have_committed, |it| matches!(it, Outcome::Claimed(_)))
}

impl Sim {
    /// Checks an answer that is known already.
    fn check_now(&mut self, call: Call) {
        assert!(self.poll(call).is_none());
    }

    pub(super) fn claim_many(&mut self) {
        let (first, now, common) =
            (self.dice.below(self.keys.len()), self.clock.truth.now(), self.new_ask());
        // Every second key is the same tenant's.
        let keys: Vec<_> = (first..self.keys.len()).step_by(2).take(4).collect();
        let asks: Vec<_> = keys
            .iter()
            .map(|_| Ask { ttl: common.ttl, lease: common.lease, ..self.new_ask() })
            .collect();
        let items =
            keys.iter().zip(&asks).map(|(&key, ask)| (Self::key_name(key), ask.fingerprint));
        let batch = self.tenant(first).claim_many(items).ttl(common.ttl);
        let batch = common.lease.into_iter().fold(batch, |batch, lease| batch.lease(lease));
        let keys_before = self.tenant(first).usage().blocking().map(|usage| usage.keys);
        let outcomes = finish(self.store(), batch).expect("a small batch");
        // An item may force a checkpoint, which frees expired keys after another item was refused.
        // So the usage afterwards does not show why, and a refusal is checked against this bound.
        let new_keys = outcomes.iter().filter(|it| may_have_added_a_key(it)).count();
        let keys_at_most = keys_before.ok().map(|keys| keys + new_keys as u64);
        for ((key, ask), outcome) in keys.into_iter().zip(asks).zip(outcomes) {
            let (heard, moment) = self.keys[key].apply(|state| state.key.claim(ask, now));
            if let Err(error) = &outcome
                && error.kind() == ErrorKind::QuotaExceeded
            {
                assert!(matches!(heard, Heard::Owner(..)), "only a new owner may be refused");
                self.take_refusal(key, error, keys_at_most);
                continue;
            }
            self.check_now(Call {
                key,
                moment,
                kind: Kind::Claim(ask.owner, heard, ready(outcome)),
            });
        }
    }

    pub(super) fn complete_many(&mut self) {
        let (tenant, now) = (self.dice.below(2), self.clock.truth.now());
        let holders: Vec<_> =
            self.holders.extract_if(.., |it| it.key % 2 == tenant).take(4).collect();
        let (mut items, mut expected) = (Vec::new(), Vec::new());
        for Holder { key, owner, claim } in holders {
            let result = self.fresh_bytes();
            let deed = Deed::Complete(result.clone());
            let (holds, moment) = self.keys[key].apply(|state| state.key.act(owner, &deed, now));
            if holds && claim.attempt() == 1 {
                self.keys[key].note_plain_success();
            }
            expected.push((key, (holds, moment)));
            items.push((claim, result));
        }
        let stored =
            finish(self.store(), self.tenant(tenant).complete_many(items)).expect("a small batch");
        for ((key, (holds, moment)), stored) in expected.into_iter().zip(stored) {
            self.check_now(Call { key, moment, kind: Kind::Deed(holds, ready(stored)) });
        }
    }

    /// The model has no state between the claim and its result, so a crash may leave none.
    pub(super) fn start_atomic(&mut self) {
        self.settle_calls();
        let (key, now) = (self.dice.below(self.keys.len()), self.clock.truth.now());
        let (ask, result) = (self.new_ask(), self.fresh_bytes());
        let (expected, moment) = self.keys[key].apply(|state| match state.key.claim(ask, now) {
            Heard::Owner(..) => {
                state.key.act(ask.owner, &Deed::Complete(result.clone()), now);
                state.commits += 1;
                None
            }
            heard => Some(heard),
        });
        self.report.transactions += 1;
        let claim = self.tenant(key).claim(Self::key_name(key), ask.fingerprint).ttl(ask.ttl);
        let atomic = claim.atomically(move |transaction| {
            increment(transaction, &Self::key_name(key))?;
            increment(transaction, "total")?;
            Ok::<_, Error>(result)
        });
        let heard = async {
            let atomic = match atomic.resume().await {
                Ok(atomic) => atomic,
                Err(error) => return Heard::of_result(&Err(error)).map(Some),
            };
            let outcome = match atomic {
                Atomic::Committed(_) => return Ok(None),
                Atomic::Completed(stored) => Outcome::Completed(stored),
                Atomic::Failed(stored) => Outcome::Failed(stored),
                Atomic::InProgress(busy) => Outcome::InProgress(busy),
                Atomic::Mismatch(mismatch) => Outcome::Mismatch(mismatch),
                Atomic::InDoubt(record) => panic!("{record:?} was not resumed"),
            };
            Ok(Some(Heard::of(&outcome)))
        };
        self.start_read_and_write(Call {
            key,
            moment,
            kind: Kind::Atomic(expected, Box::pin(heard)),
        });
    }

    pub(super) fn forget(&mut self) {
        self.settle_calls();
        let (key, now) = (self.dice.below(self.keys.len()), self.clock.truth.now());
        let (is_finished, moment) = self.keys[key].apply(|state| {
            let status = state.key.view(now).map(|view| view.status());
            matches!(status, Some(Status::Completed | Status::Failed | Status::Erased))
                .then(|| state.key.resolve(None, now))
        });
        if is_finished.is_some() {
            self.keys[key].may_be_marked = true;
            let forget = self.tenant(key).forget(Self::key_name(key));
            let forgotten = async { forget.await.map(|was_there| assert!(was_there)) };
            self.start_read_and_write(Call {
                key,
                moment,
                kind: Kind::Deed(true, Box::pin(forgotten)),
            });
        }
    }

    pub(super) fn erase(&mut self) {
        self.settle_calls();
        let (key, now) = (self.dice.below(self.keys.len()), self.clock.truth.now());
        if let (Some(result), moment) = self.keys[key].apply(|state| state.key.erase(now)) {
            self.keys[key].erased = Some(result);
            let erase = self.tenant(key).erase(Self::key_name(key));
            let erased = async { erase.await.map(|is_used| assert!(is_used)) };
            self.start_read_and_write(Call {
                key,
                moment,
                kind: Kind::Deed(true, Box::pin(erased)),
            });
        }
    }

    /// Takes the call as far as its write, whose sync may then be cut off.
    fn start_read_and_write(&mut self, call: Call) {
        let mut call = self.poll(call);
        for _ in 0..2 {
            self.background(Task::Deferred);
            call = call.and_then(|call| self.poll(call));
        }
        self.keep(call);
    }
}
