//! The bank of the example `ledger`, and its audit.

#[allow(missing_docs)]
#[path = "../../onceward/examples/ledger/bank.rs"]
pub mod bank;

use onceward::Tenant;

use crate::conformance::records::all_pages;

/// The balances must be exactly what the stored receipts add up to.
pub fn audit(bank: &Tenant, acknowledged: &[u64]) {
    let records = all_pages(|after| bank.export(after));
    let mut expected = vec![bank::OPENING_BALANCE; bank::ACCOUNTS.into()];
    for result in records.values().filter_map(|record| record.result()) {
        let bank::Receipt { transfer, applied } = serde_json::from_slice(result).unwrap();
        expected[usize::from(transfer.from)] -= transfer.amount * i64::from(applied);
        expected[usize::from(transfer.to)] += transfer.amount * i64::from(applied);
    }
    let balances = bank::balances(bank).unwrap();
    assert_eq!(balances, expected);
    assert_eq!(balances.iter().sum::<i64>(), bank::OPENING_BALANCE * i64::from(bank::ACCOUNTS));
    assert!(balances.iter().all(|&balance| balance >= 0));
    assert!(
        acknowledged
            .iter()
            .all(|number| records[&("bank".into(), number.to_string().into())].result().is_some())
    );
}
