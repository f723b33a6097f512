//! A host against guests that do not keep to the protocol.

use std::borrow::Cow;
use std::io::{Read, Write as _};
use std::path::Path;
use std::time::Duration;

use onceward_core::{Ending, Expect, Extras, ProcessId, Scan, Swap, Swapped, TenantName, Write};
use onceward_engine::Durability;

use super::channel::{push_frame, send};
use super::socket::Connection;
use super::wire::*;
use crate::internal::Snapshot;
use crate::{Fingerprint, Outcome, Record, Store};

fn host(directory: &Path) -> Store {
    let store = Store::builder().multi_process(true).open(directory).unwrap();
    complete(&store, "large", &[7; 1 << 20]);
    store
}

fn complete(store: &Store, key: &str, result: &[u8]) {
    let outcome = store.tenant("shop").unwrap().claim(key, Fingerprint::of("")).blocking();
    let Ok(Outcome::Claimed(claim)) = outcome else { panic!("{outcome:?}") };
    claim.complete(result).blocking().unwrap();
}

fn hello(process: u64) -> Hello {
    let (cap, encryption_mark) = Default::default();
    let durability = Durability::Synced;
    let settings = GuestSettings {
        durability,
        write_bytes_max: 1 << 20,
        transaction_bytes_max: 999,
        cap,
        encryption_mark,
    };
    Hello::Guest(ProcessId(process), settings)
}

fn connect(directory: &Path, process: u64) -> Connection {
    let mut connection = Connection::open(directory, Duration::from_secs(60)).unwrap().unwrap();
    connection.introduce(directory, &hello(process)).unwrap().unwrap().unwrap();
    connection
}

fn insert(key: &[u8]) -> Swap {
    let expiry = std::time::UNIX_EPOCH + Duration::from_secs(4_000_000_000);
    let mut record = Snapshot::from(Record::completed("shop", key, "done", expiry).unwrap()).0;
    (record.written_at, record.keep) =
        (Default::default(), Duration::from_secs(3_000_000_000).into());
    Swap::new(Expect::Vacant, Write::Restore(record))
}

/// One of each kind of message. Those that name a path are left out, so that no change to them can write a file.
fn conversation() -> Vec<u8> {
    let (tenant, mut frames) = (TenantName::new("shop").unwrap(), Vec::new());
    let (id, read) = (CallId(1), TableRead::Get("table".into(), b"row"[..].into()));
    let step = |then| {
        let writes = vec![("table".into(), b"row"[..].into(), Some(b"value"[..].into()))];
        ToHost::Step(CallId(2), Step { turn: id, writes, then })
    };
    for message in [
        ToHost::Swap(Cow::Owned(insert(b"new"))),
        ToHost::Call(id, Cow::Owned(Call::Load(tenant.id(b"new")))),
        ToHost::Call(id, Cow::Owned(Call::Scan(Scan::default()))),
        ToHost::Call(id, Cow::Owned(Call::ReadTable(tenant.clone(), read.clone()))),
        ToHost::Begin(id, tenant),
        step(TableAction::Read(read)),
        step(TableAction::End(Ending::CommitWith(insert(b"with rows").into()))),
    ] {
        push_frame(&mut frames, &message);
    }
    frames
}

#[test]
fn a_guest_that_reads_no_answers_is_not_read_either_and_gets_them_all_later() {
    let directory = tempfile::tempdir().unwrap();
    let store = host(directory.path());
    let Connection { stream, mut inbox } = connect(directory.path(), 1);
    let (replay, mut sent) = (ToHost::Swap(Cow::Owned(insert(b"large"))), 0);
    stream.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
    while send(&stream, &replay).is_ok() {
        sent += 1;
        assert!(sent < 5000, "the host takes requests for gigabytes of answers");
    }
    complete(&store, "the host goes on", b"");
    for _ in 0..sent.min(100) {
        let answer = inbox.receive(&mut &stream, MESSAGE_BYTES_MAX).unwrap();
        assert!(matches!(answer, FromHost::Swapped(Ok(Swapped::Refused(_)))));
    }
}

#[test]
fn a_write_that_the_api_could_not_have_made_ends_the_connection() {
    let directory = tempfile::tempdir().unwrap();
    let store = host(directory.path());
    let mut long_label = insert(b"key");
    if let Write::Restore(record) = &mut long_label.write {
        record.extras =
            Some(Extras { label: Some("x".repeat(20_000)), ..Extras::default() }.into());
    }
    for (process, swap) in (1..).zip([insert(&[7; 20_000]), insert(b""), long_label]) {
        let mut stream = connect(directory.path(), process).stream;
        send(&stream, &ToHost::Swap(Cow::Owned(swap))).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(store.stats().blocking().unwrap().usage.keys, 1);
}

#[test]
fn garbled_messages_leave_the_host_whole() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(0));
    let store = host(directory.path());
    for process in 0..300 {
        let (mut stream, mut frames) = (connect(directory.path(), process).stream, conversation());
        for _ in 0..process % 4 {
            let place = rng.usize(..frames.len());
            frames[place] = [0, 1, 2, 253, 255, rng.u8(..)][rng.usize(..6)];
        }
        let _ = stream.write_all(&frames);
    }
    complete(&store, "afterwards", b"");
    store.close().blocking().unwrap();
    let reopened = Store::open(&directory).unwrap();
    let verified =
        crate::internal::engine(&reopened).unwrap().verify(std::sync::Arc::new(|_, _| {}));
    assert!(crate::internal::block_on(verified).unwrap().records >= 3);
}

#[test]
fn the_seeds_of_the_fuzz_target_are_of_this_protocol() {
    let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/seeds/socket");
    let mut frames = [conversation(), Vec::new(), Vec::new(), Vec::new()];
    push_frame(&mut frames[1], &hello(1));
    push_frame(&mut frames[2], &FromHost::Swapped(Ok(Swapped::Applied(Default::default()))));
    let refusal = crate::Error::new(crate::ErrorKind::QuotaExceeded, "full");
    push_frame(&mut frames[3], &FromHost::Answer(CallId(1), Err(refusal.into())));
    for (name, frames) in ["calls", "hello", "swapped", "refusal"].into_iter().zip(frames) {
        if std::env::var_os("ONCEWARD_WRITE_SEEDS").is_some() {
            std::fs::write(seeds.join(name), &frames).unwrap();
        }
        assert!(decode_untrusted(&frames) > 0);
        let why = "the protocol has changed: give it a new number, and set ONCEWARD_WRITE_SEEDS";
        assert!(std::fs::read(seeds.join(name)).unwrap() == frames, "{why}");
    }
}
