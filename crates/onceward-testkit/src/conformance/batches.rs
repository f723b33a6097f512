//! Calls on many keys, and the atomic call.
#![allow(missing_docs)]

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;

use onceward::{
    Atomic, Attempt, Error, ErrorKind, Failure, Fingerprint, Outcome, RunError, Status, Store,
};

use super::claims::{assert_completed, claim, one_of_each};
use super::{LONG, Open, SHORT, outlast_short};
use crate::{claimed, fingerprint, recovered};

pub fn each_item_gets_its_own_answer(open: Open<'_>) {
    let store = open(Store::builder().max_result_bytes(10));
    let tenant = store.tenant("shop").unwrap();
    let _held = one_of_each(&tenant);
    let keys = ["new", "completed", "failed", "open", "abandoned", "", "new", "abandoned", "large"];
    let items =
        keys.map(|key| (key, fingerprint())).into_iter().chain([("new", Fingerprint::of("other"))]);
    let mut outcomes = tenant.claim_many(items).blocking().unwrap().into_iter();
    let mut next = || outcomes.next().unwrap();
    let new = claimed(next());
    assert!(matches!(
        [next(), next(), next()],
        [Ok(Outcome::Completed(_)), Ok(Outcome::Failed(_)), Ok(Outcome::InProgress(_))]
    ));
    let taken_over = recovered(next());
    assert_eq!(next().unwrap_err().kind(), ErrorKind::InvalidInput);
    assert!(matches!([next(), next()], [Ok(Outcome::InProgress(_)), Ok(Outcome::InProgress(_))]));
    let large = claimed(next());
    assert!(matches!(next(), Ok(Outcome::Mismatch(_))));

    let [neighbour, elsewhere] =
        [store.tenant("other"), Store::in_memory().unwrap().tenant("shop")].map(Result::unwrap);
    let [theirs, foreign] = [&neighbour, &elsewhere].map(|tenant| claimed(claim(tenant, "key")));
    let results =
        [(new, "one"), (theirs, ""), (large, "far too long"), (foreign, ""), (taken_over, "two")];
    let stored = tenant.complete_many(results).blocking().unwrap();
    let kinds: Vec<_> =
        stored.into_iter().map(|stored| stored.err().map(|error| error.kind())).collect();
    let invalid = Some(ErrorKind::InvalidInput);
    assert_eq!(kinds, [None, invalid, Some(ErrorKind::TooLarge), invalid, None]);
    assert_eq!(store.stats().blocking().unwrap().results_not_stored, 2, "the third is elsewhere's");
    assert_completed(&tenant, "new", "one");
    assert_completed(&tenant, "abandoned", "two");
    for (tenant, key) in [(&neighbour, "key"), (&elsewhere, "key"), (&tenant, "large")] {
        drop(recovered(claim(tenant, key)));
    }
    let endless = tenant.claim_many(std::iter::repeat(("key", fingerprint()))).blocking();
    assert_eq!(endless.unwrap_err().kind(), ErrorKind::TooLarge);
}

pub fn racing_batches_share_no_key(open: Open<'_>) {
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    let items = |count: u16| (0..count).map(|key| (key.to_be_bytes(), fingerprint()));
    let work = || {
        let outcomes = (0u16..).zip(tenant.claim_many(items(500)).blocking().unwrap());
        let owned = outcomes.filter_map(|(key, outcome)| match outcome.unwrap() {
            Outcome::Claimed(claim) => Some((claim, key.to_be_bytes())),
            _ => None,
        });
        tenant.complete_many(owned).blocking().unwrap().into_iter().map(Result::unwrap).count()
    };
    let owned =
        thread::scope(|scope| [(); 3].map(|()| scope.spawn(work)).map(|it| it.join().unwrap()));
    assert_eq!(owned.iter().sum::<usize>(), 500);
    let mut claims = Vec::new();
    for (key, outcome) in (0u16..).zip(tenant.claim_many(items(2000)).blocking().unwrap()) {
        match outcome.unwrap() {
            Outcome::Completed(stored) => assert!(key < 500 && stored.bytes() == key.to_be_bytes()),
            outcome => claims.push((claimed(Ok(outcome)), "")),
        }
    }
    let stored = tenant.complete_many(claims).blocking().unwrap();
    assert_eq!(stored.into_iter().map(Result::unwrap).count(), 1500);
}

pub fn batches_never_wait_for_each_other_in_a_circle(open: Open<'_>) {
    const KEYS: u8 = 20;
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    // Each batch finds keys to claim and keys to wait for, whichever of them is sent first.
    let blockers = [5, 15].map(|key| claimed(tenant.claim([key], fingerprint()).blocking()));
    let consume = |keys: Vec<u8>| {
        let batch = tenant.claim_many(keys.into_iter().map(|key| ([key], fingerprint())));
        let mine = batch.wait(LONG).blocking().unwrap().into_iter().filter_map(|it| match it {
            Ok(Outcome::Claimed(claim)) => Some((claim, "")),
            Ok(Outcome::Completed(_)) => None,
            other => panic!("{other:?}"),
        });
        tenant.complete_many(mine).blocking().unwrap().into_iter().map(Result::unwrap).count()
    };
    let completed = thread::scope(|scope| {
        let orders = [(0..KEYS).collect(), (0..KEYS).rev().collect(), (10..KEYS).collect()];
        let consumers = orders.map(|keys| scope.spawn(|| consume(keys)));
        thread::sleep(SHORT / 4);
        blockers.into_iter().for_each(|claim| claim.release().blocking().unwrap());
        consumers.map(|consumer| consumer.join().unwrap())
    });
    assert_eq!(completed.iter().sum::<usize>(), usize::from(KEYS));
}

pub fn a_batch_takes_the_options_of_a_claim(open: Open<'_>) {
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    let batch = |keys: &[&str]| tenant.claim_many(keys.iter().map(|key| (key, fingerprint())));
    let leased = batch(&["leased"]).lease(SHORT).store_requests(["pay"]).blocking().unwrap();
    let mut waited = batch(&["leased", "new", "new"]).wait(LONG).ttl(SHORT).blocking().unwrap();
    assert!(matches!(waited.pop(), Some(Ok(Outcome::InProgress(_)))), "it waited for itself");
    let (new, taken_over) = (claimed(waited.remove(1)), recovered(waited.remove(0)));
    assert_eq!(taken_over.as_attempt().request(), Some(&b"pay"[..]));
    tenant.complete_many([(new, "")]).blocking().unwrap().remove(0).unwrap();
    outlast_short();
    assert!(tenant.get("new").blocking().unwrap().is_none());
    let miscounted = batch(&["a", "b"]).store_requests(["one"]).blocking();
    assert_eq!(miscounted.unwrap_err().kind(), ErrorKind::InvalidInput);
    drop(leased);
}

pub fn a_typed_batch_reports_on_each_message(open: Open<'_>) {
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    let handle = async |new: Vec<(&str, Attempt)>| -> Vec<Result<u32, Failure>> {
        let handle = |(message, attempt): (&str, Attempt)| match (message, attempt.number()) {
            ("decline", _) => Err(Failure::refuse("declined")),
            ("later", _) => Err(Failure::nothing_happened("no connection")),
            ("crash", 1) => Err("the gateway hung up".into()),
            (_, number) => Ok(number),
        };
        new.into_iter().map(handle).collect()
    };
    let describe = |report: Result<onceward::Ran<u32>, RunError<u32>>| match report {
        Ok(ran) => format!("{}{}", ran.value, if ran.replayed { " again" } else { "" }),
        Err(error) if error.is_done() => "done".into(),
        Err(RunError::NothingHappened(_)) => "retry".into(),
        Err(RunError::InProgress(_)) => "busy".into(),
        Err(RunError::Unknown(_) | RunError::InDoubt(_)) => "doubt".into(),
        Err(RunError::Mismatch(_)) => "reused".into(),
        Err(error) => panic!("{error}"),
    };
    let messages = [
        ("a", "pay"),
        ("b", "decline"),
        ("c", "later"),
        ("d", "crash"),
        ("a", "pay"),
        ("b", "decline"),
        ("d", "crash"),
        ("a", "other"),
    ];
    let reports = |call: onceward::RunManyOp<'_, _, _>| {
        Vec::from_iter(call.blocking().unwrap().into_iter().map(describe))
    };
    let batch = || tenant.run_many(messages, handle);
    assert_eq!(
        reports(batch()),
        ["1", "done", "retry", "doubt", "1 again", "done", "busy", "reused"]
    );
    assert_eq!(reports(batch())[..4], ["1 again", "done", "retry", "doubt"]);
    assert_eq!(reports(batch().resume())[3..7], ["2", "1 again", "done", "2 again"]);
    assert!(tenant.run("a", "pay", async |_| Ok(0)).blocking().unwrap().replayed);

    let short = tenant.run_many([("x", 1), ("y", 2)], async |_| vec![Ok(())]).store_requests();
    assert!(short.blocking().unwrap().iter().all(|it| matches!(it, Err(RunError::Unknown(_)))));
    assert_eq!(tenant.get("y").blocking().unwrap().unwrap().request(), Some(&b"2"[..]));
}

pub fn an_atomic_call_commits_once_or_is_unsupported(open: Open<'_>) {
    let (tenant, runs) = (open(Store::builder()).tenant("shop").unwrap(), AtomicU32::new(0));
    let add_row = |key: &'static str| {
        tenant.claim(key, fingerprint()).atomically(|tables| {
            tables.put("rows", runs.fetch_add(1, SeqCst).to_string(), "").map(|()| "added")
        })
    };
    if tenant.table("rows").get("").blocking().is_err() {
        return assert_eq!(add_row("key").blocking().unwrap_err().kind(), ErrorKind::Unsupported);
    }
    let race = || add_row("key").blocking().unwrap();
    let answers =
        thread::scope(|scope| [(); 8].map(|()| scope.spawn(race)).map(|it| it.join().unwrap()));
    let replays =
        answers.iter().filter(|it| matches!(it, Atomic::Completed(it) if it.bytes() == b"added"));
    assert_eq!((runs.load(SeqCst), replays.count()), (1, 7));

    let failing = tenant.claim("failing", fingerprint()).atomically(|tables| {
        tables.put("rows", "never", "")?;
        Err::<&str, _>(Error::new(ErrorKind::Conflict, "no funds"))
    });
    let error = failing.blocking().unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Conflict, "no funds"));
    assert!(tenant.get("failing").blocking().unwrap().is_none());
    let _held = one_of_each(&tenant);
    let answers = ["open", "abandoned", "failed"].map(|key| add_row(key).blocking().unwrap());
    assert!(matches!(answers, [Atomic::InProgress(_), Atomic::InDoubt(_), Atomic::Failed(_)]));
    assert!(matches!(add_row("abandoned").resume().blocking(), Ok(Atomic::Committed("added"))));
    let record = tenant.get("abandoned").blocking().unwrap().unwrap();
    assert_eq!((record.status(), record.attempt()), (Status::Completed, 2));
    assert_eq!(tenant.table("rows").range(.., 10).blocking().unwrap().len(), 2);
    let record = tenant.get("key").blocking().unwrap().unwrap();
    assert_eq!(record.created_at(), record.status_since());
}

pub fn a_message_is_held_back_behind_an_unfinished_one_of_its_group(open: Open<'_>) {
    let tenant = open(Store::builder()).tenant("shop").unwrap();
    let one =
        |key, group: &'static str| tenant.run(key, group, async |_| Err::<(), _>("cut off".into()));
    assert!(one("a1", "a").blocking().is_err());
    assert!(
        tenant.run("c1", "c", async |_| Err::<(), _>(Failure::refuse("no"))).blocking().is_err()
    );
    let batch = ["a0", "a1", "b1", "a2", "a2", "b2", "c1", "c2", "d1", "d1", "d2"]
        .map(|key| (key, &key[..1]));
    let run = || {
        let handler = async |new: Vec<(&str, Attempt)>| new.iter().map(|_| Ok(())).collect();
        let reports = tenant.run_many(batch, handler).group_by(|group| *group).blocking().unwrap();
        let letter = |report: Result<onceward::Ran<()>, _>| match report {
            Ok(ran) if ran.replayed => '=',
            Ok(_) => '+',
            Err(RunError::HeldBack) => 'h',
            Err(RunError::InDoubt(_)) => '?',
            Err(RunError::InProgress(_)) => 'p',
            Err(error) if error.is_done() => 'x',
            Err(error) => panic!("{error}"),
        };
        String::from_iter(reports.into_iter().map(letter))
    };
    // Its handler waits for the batch, so `b1` is in progress meanwhile.
    let during = async |_| {
        assert_eq!(run(), "+?phhhx++=+");
        Ok(())
    };
    tenant.run("b1", "b", during).blocking().unwrap();
    assert!(tenant.get("a2").blocking().unwrap().is_none());
    assert_eq!(run(), "=?=hh+x====");

    let unordered = tenant.run_many(batch, async |_| Vec::<Result<(), _>>::new()).store_requests();
    let refused = unordered.group_by(|group| *group).blocking().unwrap_err();
    assert_eq!(refused.kind(), onceward::ErrorKind::InvalidInput);
}
