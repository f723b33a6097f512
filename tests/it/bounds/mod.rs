//! What the engine takes of the disk, of memory and of other tenants' time stays bounded.

mod cost;
mod overload;
mod reserve;
mod space;

use std::path::Path;
use std::process::Command;

use onceward::{Claim, Error, Result, Store, Tenant};
use onceward_testkit::{claimed, fingerprint};

/// Sets rows of the table "rows" in one call, whose key is `call`.
fn put_rows(
    tenant: &Tenant,
    call: u64,
    rows: impl Iterator<Item = u64>,
    value: &[u8],
) -> Result<()> {
    let write = tenant.claim(call.to_be_bytes(), fingerprint()).atomically(|transaction| {
        rows.into_iter().try_for_each(|row| transaction.put("rows", row.to_be_bytes(), value))?;
        Ok::<_, Error>("")
    });
    write.blocking().map(drop)
}

/// Claims numbered keys with a stored request of this size.
fn open_claims(tenant: &Tenant, keys: std::ops::Range<u32>, request_bytes: usize) -> Vec<Claim> {
    let claim = |key: u32| {
        tenant.claim(key.to_be_bytes(), fingerprint()).store_request(vec![7; request_bytes])
    };
    keys.map(|key| claimed(claim(key).blocking())).collect()
}

fn disk_bytes(store: &Store) -> u64 {
    store.stats().blocking().unwrap().disk_bytes
}

/// The numbers that the program `confined` prints.
fn confined(directory: &Path, mode: &str) -> Vec<u64> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_confined")).arg(directory).arg(mode).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout)
        .unwrap()
        .split_whitespace()
        .map(|it| it.parse().unwrap())
        .collect()
}
