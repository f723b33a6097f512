//! Submitting calls, and checking their answers.

use std::task::Poll;
use std::time::{Duration, SystemTime};

use onceward::{
    Claim, Error, ErrorKind, Fingerprint, Outcome, Record, Resolution, Result, Status, Transaction,
};
use onceward_core::BoxFuture;
use onceward_engine::Task;

use super::Sim;
use super::history::{History, Moment};
use crate::model::{Ask, Deed, Heard, OwnerId, View};
use crate::poll_once;

pub(super) const STORE_TTL: Duration = Duration::from_secs(60);
pub(super) const RESULT_BYTES_MAX: usize = 40_000;
const CALLS_IN_FLIGHT_MAX: usize = 16;

pub(super) struct Holder {
    pub(super) key: usize,
    pub(super) owner: OwnerId,
    pub(super) claim: Claim,
}

impl Holder {
    pub(super) fn vanish(self, keys: &mut [History], now: SystemTime) {
        keys[self.key].apply(|state| state.key.act(self.owner, &Deed::Vanish, now));
    }
}

pub(super) struct Call {
    pub(super) key: usize,
    pub(super) moment: Moment,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Claim(OwnerId, Heard, BoxFuture<Result<Outcome>>),
    /// It is `None` for a commit, as the call does not tell what it took over.
    Atomic(Option<Heard>, BoxFuture<Result<Option<Heard>>>),
    /// Whether the owner still holds the key.
    Deed(bool, BoxFuture<Result<()>>),
    Read(Option<View>, BoxFuture<Result<Option<Record>>>),
    Row(u64, BoxFuture<Result<Option<Vec<u8>>>>),
}

pub(super) fn count(value: Option<Vec<u8>>) -> u64 {
    value.map_or(0, |bytes| u64::from_le_bytes(bytes.try_into().expect("eight bytes")))
}

pub(super) fn increment(transaction: &mut Transaction<'_>, row: &str) -> Result<()> {
    let incremented = count(transaction.get("commits", row)?) + 1;
    transaction.put("commits", row, incremented.to_le_bytes())
}

impl Sim {
    /// Unique, so that no result can pass for another.
    pub(super) fn fresh_bytes(&mut self) -> Vec<u8> {
        self.serial += 1;
        let length = if self.dice.one_in(12) {
            self.dice.pick(&[5_000, 17_000, RESULT_BYTES_MAX])
        } else {
            8 + self.dice.below(200)
        };
        let length = if self.shape.ring_sectors < 32 { length.min(5_000) } else { length };
        // Spread out, so that no number in a header looks like it.
        let pattern = self.serial.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        pattern.to_le_bytes().into_iter().cycle().take(length).collect()
    }

    pub(super) fn new_ask(&mut self) -> Ask {
        self.serial += 1;
        Ask {
            owner: OwnerId(self.serial),
            fingerprint: Fingerprint::of([u8::from(self.dice.one_in(8))]),
            ttl: Duration::from_secs(self.dice.pick(&[60, 5, 300])),
            lease: self.dice.one_in(3).then(|| Duration::from_secs(self.dice.pick(&[5, 30]))),
        }
    }

    pub(super) fn start_claim(&mut self) {
        let (key, now) = (self.dice.below(self.keys.len()), self.clock.truth.now());
        let ask = self.new_ask();
        let mut claim = self.tenant(key).claim(Self::key_name(key), ask.fingerprint).ttl(ask.ttl);
        if let Some(lease) = ask.lease {
            claim = claim.lease(lease);
        }
        // A takeover or a claim of a forgotten key makes two swaps, which the model takes as one.
        let (view, _) = self.keys[key].apply(|state| state.key.view(now));
        self.keys[key].undo_last();
        let takes_two_swaps =
            view.map_or(self.keys[key].may_be_marked, |view| view.status() == Status::Abandoned);
        let (heard, moment) = self.keys[key].apply(|state| state.key.claim(ask, now));
        let mut call = self.poll(Call {
            key,
            moment,
            kind: Kind::Claim(ask.owner, heard, claim.into_future()),
        });
        if takes_two_swaps {
            self.background(Task::Deferred);
            self.background(Task::Flush);
            call = call.and_then(|call| self.poll(call));
        }
        // The second swap may wait for a worker, and a sweep must not get in before it. A refusal
        // for lack of room must also be known before the model goes on.
        if takes_two_swaps || self.shape.quota.is_some() || self.shape.disk_fills {
            self.background(Task::Deferred);
            call = call.and_then(|call| self.poll(call));
        }
        self.keep(call);
    }

    pub(super) fn start_deed(&mut self) {
        if self.holders.is_empty() {
            return;
        }
        let Holder { key, owner, claim } =
            self.holders.swap_remove(self.dice.below(self.holders.len()));
        let (bytes, now, choice) =
            (self.fresh_bytes(), self.clock.truth.now(), self.dice.below(12));
        let is_plain_success = choice < 3 && claim.attempt() == 1;
        let (deed, future) = match choice {
            0..3 => (Deed::Complete(bytes.clone()), claim.complete(bytes).into_future()),
            3 => (Deed::Fail(bytes.clone()), claim.fail(bytes).into_future()),
            4 | 5 => (Deed::Release, claim.release().into_future()),
            6 | 7 => {
                let (deed, call) = if choice == 6 {
                    (Deed::Renew, claim.renew())
                } else {
                    (Deed::Progress(bytes.clone()), claim.save_progress(bytes))
                };
                self.holders.push(Holder { key, owner, claim });
                (deed, call.into_future())
            }
            8 => return Holder { key, owner, claim }.vanish(&mut self.keys, now),
            _ => return self.start_transaction(Holder { key, owner, claim }, bytes),
        };
        let (holds, moment) = self.keys[key].apply(|state| state.key.act(owner, &deed, now));
        if holds && is_plain_success {
            self.keys[key].note_plain_success();
        }
        let call = self.poll(Call { key, moment, kind: Kind::Deed(holds, future) });
        self.keep_unless_refused(call);
    }

    /// A refusal for lack of room must be known before the model goes on.
    fn keep_unless_refused(&mut self, mut call: Option<Call>) {
        if self.shape.disk_fills {
            self.background(Task::Deferred);
            call = call.and_then(|call| self.poll(call));
        }
        self.keep(call);
    }

    fn start_transaction(&mut self, Holder { key, owner, claim }: Holder, result: Vec<u8>) {
        let (deed, now) = (Deed::Complete(result.clone()), self.clock.truth.now());
        let (holds, moment) = self.keys[key].apply(|state| {
            let holds = state.key.act(owner, &deed, now);
            state.commits += u64::from(holds);
            holds
        });
        self.report.transactions += 1;
        let commit = claim.complete_with(move |transaction| {
            increment(transaction, &Self::key_name(key))?;
            increment(transaction, "total")?;
            Ok::<_, Error>(result)
        });
        let call = self.poll(Call {
            key,
            moment,
            kind: Kind::Deed(holds, Box::pin(async { commit.await.map(drop) })),
        });
        self.background(Task::Deferred);
        self.keep_unless_refused(call);
    }

    pub(super) fn start_read(&mut self) {
        let (key, now) = (self.dice.below(self.keys.len()), self.clock.truth.now());
        let (tenant, name) = (self.tenant(key), Self::key_name(key));
        let ((view, commits), moment) =
            self.keys[key].apply(|state| (state.key.view(now), state.commits));
        let call = if self.dice.one_in(3) {
            // A row tells of its last commit, and of nothing later.
            let moment = self.keys[key].first_with_commits(commits);
            let call = self.poll(Call {
                key,
                moment,
                kind: Kind::Row(commits, tenant.table("commits").get(name).into_future()),
            });
            self.background(Task::Deferred);
            call
        } else {
            self.poll(Call { key, moment, kind: Kind::Read(view, tenant.get(name).into_future()) })
        };
        self.keep(call);
    }

    /// An operator settles an unfinished key.
    pub(super) fn resolve(&mut self) {
        let (key, now) = (self.dice.below(self.keys.len()), self.clock.truth.now());
        let mut read = self.tenant(key).get(Self::key_name(key)).into_future();
        self.background(Task::Deferred);
        self.background(Task::Flush);
        let Poll::Ready(Ok(Some(record))) = poll_once(&mut read) else { return };
        if matches!(record.status(), Status::InProgress | Status::Abandoned) {
            let result = self.dice.one_in(2).then(|| self.fresh_bytes());
            let future = self
                .store()
                .resolve(&record, result.clone().map_or(Resolution::Forget, Resolution::Complete));
            let ((), moment) = self.keys[key].apply(|state| state.key.resolve(result, now));
            let call =
                self.poll(Call { key, moment, kind: Kind::Deed(true, future.into_future()) });
            self.background(Task::Deferred);
            self.keep_unless_refused(call);
        }
    }

    pub(super) fn keep(&mut self, call: Option<Call>) {
        self.calls.extend(call);
        if self.calls.len() > CALLS_IN_FLIGHT_MAX {
            self.settle_calls();
        }
    }

    /// With the background work done, every call must have its answer.
    pub(super) fn settle_calls(&mut self) {
        for _ in 0..2 {
            self.background(Task::Deferred);
            self.background(Task::Flush);
            self.collect_answers();
        }
        assert!(self.calls.is_empty(), "a call hangs");
    }

    pub(super) fn cancel_call(&mut self) {
        if self.calls.is_empty() {
            return;
        }
        let call = self.calls.swap_remove(self.dice.below(self.calls.len()));
        if let Kind::Claim(owner, ..) = call.kind {
            let now = self.clock.truth.now();
            self.keys[call.key].apply(|state| state.key.act(owner, &Deed::Release, now));
        }
    }

    pub(super) fn collect_answers(&mut self) {
        for call in std::mem::take(&mut self.calls) {
            let pending = self.poll(call);
            self.calls.extend(pending);
        }
    }

    /// Checks the answer if there is one, and otherwise gives the call back.
    pub(super) fn poll(&mut self, mut call: Call) -> Option<Call> {
        let Poll::Ready(checked) = self.check(call.key, &mut call.kind) else { return Some(call) };
        let history = &mut self.keys[call.key];
        match checked {
            Ok(()) => {
                history.note_answered(call.moment);
                self.report.answers += 1;
            }
            Err(error)
                if error.kind() == ErrorKind::StorageFull
                    && matches!(call.kind, Kind::Deed(..)) =>
            {
                history.note_not_committed(call.moment);
                self.has_refused_owner = true;
                self.expect_fault(&error);
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::QuotaExceeded | ErrorKind::StorageFull)
                    && !error.store_stopped() =>
            {
                assert!(
                    matches!(
                        call.kind,
                        Kind::Claim(_, Heard::Owner(..), _) | Kind::Atomic(None, _)
                    ),
                    "only a new owner may be refused: {error:?}"
                );
                let usage = self.tenant(call.key).usage().blocking();
                self.take_refusal(call.key, &error, usage.ok().map(|usage| usage.keys));
            }
            Err(error) => {
                let writes = matches!(
                    call.kind,
                    Kind::Deed(true, _)
                        | Kind::Claim(_, Heard::Owner(..), _)
                        | Kind::Atomic(None, _)
                );
                if writes && !error.may_have_committed() {
                    history.note_not_committed(call.moment);
                }
                self.expect_fault(&error);
            }
        }
        None
    }

    /// Undoes the model's claim. A refusal needs its cause: a tenant that is at its quota, or a disk
    /// that has been full. `tenant_keys` is unknown once the store has stopped.
    pub(super) fn take_refusal(&mut self, key: usize, error: &Error, tenant_keys: Option<u64>) {
        self.keys[key].undo_last();
        self.report.refusals += 1;
        assert!(!error.may_have_committed(), "{error:?}");
        if error.kind() == ErrorKind::StorageFull {
            return assert!(
                self.shape.disk_fills && self.disk.faults() > self.faults_at_open,
                "{error:?}"
            );
        }
        let quota = self.shape.quota.expect("a quota was set");
        assert!(tenant_keys.is_none_or(|keys| keys >= quota), "at {tenant_keys:?} keys: {error:?}");
    }

    fn check(&mut self, key: usize, kind: &mut Kind) -> Poll<Result<()>> {
        match kind {
            Kind::Claim(owner, expected, future) => poll_once(future).map(|outcome| {
                assert_eq!(Heard::of_result(&outcome)?, *expected, "claim of key {key}");
                if let Ok(Outcome::Claimed(claim) | Outcome::Recovered(claim)) = outcome {
                    self.holders.push(Holder { key, owner: *owner, claim });
                }
                Ok(())
            }),
            Kind::Atomic(expected, future) => poll_once(future)
                .map_ok(|heard| assert_eq!(heard, *expected, "atomic call on key {key}")),
            Kind::Deed(holds, future) => poll_once(future).map(|result| match result {
                Err(error) if error.kind() != ErrorKind::ClaimLost => Err(error),
                result => {
                    assert_eq!(result.is_ok(), *holds, "write to key {key}: {result:?}");
                    Ok(())
                }
            }),
            Kind::Read(expected, future) => poll_once(future).map_ok(|record| {
                assert_eq!(record.map(|it| self.leads.view(it)), *expected, "read of key {key}")
            }),
            Kind::Row(expected, future) => poll_once(future)
                .map_ok(|row| assert_eq!(count(row), *expected, "row of key {key}")),
        }
    }
}
