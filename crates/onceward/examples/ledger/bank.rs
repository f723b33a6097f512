//! Accounts in a tenant's table, changed only together with an idempotency record.

use onceward::{Atomic, Error, ErrorKind, Fingerprint, Result, Tenant, Transaction};
use serde::{Deserialize, Serialize};

pub const ACCOUNTS: u8 = 20;
pub const OPENING_BALANCE: i64 = 1000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Transfer {
    pub from: u8,
    pub to: u8,
    pub amount: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub transfer: Transfer,
    /// False if the funds were short.
    pub applied: bool,
}

impl Transfer {
    /// The same number always asks for the same transfer, as a client's retry would.
    pub fn numbered(number: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(number);
        Self { from: rng.u8(..ACCOUNTS), to: rng.u8(..ACCOUNTS), amount: rng.i64(1..300) }
    }

    fn apply(self, tx: &mut Transaction<'_>) -> Result<Vec<u8>> {
        let applied = decode(tx.get("accounts", [self.from])?)? >= self.amount;
        for (account, change) in
            [(self.from, -self.amount), (self.to, self.amount)].into_iter().filter(|_| applied)
        {
            let balance = decode(tx.get("accounts", [account])?)?;
            tx.put("accounts", [account], (balance + change).to_string())?;
        }
        serde_json::to_vec(&Receipt { transfer: self, applied }).map_err(encoding)
    }
}

/// Makes the transfer unless it was made before, and says whether this call made it.
pub fn transfer(bank: &Tenant, number: u64) -> Result<bool> {
    let transfer = Transfer::numbered(number);
    let fingerprint = Fingerprint::builder()
        .part([transfer.from, transfer.to])
        .part(transfer.amount.to_be_bytes())
        .finish();
    // The key, the balances and the receipt are one write, so a crash leaves nothing in doubt.
    match bank
        .claim(number.to_string(), fingerprint)
        .atomically(|tx| transfer.apply(tx))
        .blocking()?
    {
        Atomic::Committed(_) => Ok(true),
        Atomic::Completed(_) => Ok(false),
        other => Err(Error::new(ErrorKind::Conflict, format!("transfer {number} got {other:?}"))),
    }
}

pub fn balances(bank: &Tenant) -> Result<Vec<i64>> {
    (0..ACCOUNTS).map(|account| decode(bank.table("accounts").get([account]).blocking()?)).collect()
}

fn decode(balance: Option<Vec<u8>>) -> Result<i64> {
    balance.map_or(Ok(OPENING_BALANCE), |bytes| serde_json::from_slice(&bytes).map_err(encoding))
}

fn encoding(error: serde_json::Error) -> Error {
    Error::new(ErrorKind::Encoding, error)
}
