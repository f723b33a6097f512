use onceward_core::{Access, Ending, Result, Transaction};

use super::KeyRange;
use super::transaction::Values;
use crate::{Op, Tenant};

/// One of a tenant's own tables, for reading. Only
/// [`Claim::complete_with`](crate::Claim::complete_with) writes to it, and its rows do not expire.
#[derive(Clone, Debug)]
pub struct Table {
    tenant: Tenant,
    name: String,
}

impl Tenant {
    /// The table with this name, which is empty until something is put in it.
    pub fn table(&self, name: impl Into<String>) -> Table {
        Table { tenant: self.clone(), name: name.into() }
    }

    fn values(&self) -> Values<'_> {
        Values { encryption: &self.store.0.encryption, tenant: &self.name }
    }

    /// Runs one step on the tenant's tables, and answers once what it saw and wrote is durable.
    pub(crate) fn on_tables<T: Send + 'static>(
        &self,
        access: Access,
        step: impl Fn(&mut dyn Transaction) -> Result<T> + Send + 'static,
    ) -> Op<T> {
        let tenant = self.clone();
        Op::new(move |caller| async move {
            let Tenant { store, name } = tenant.clone();
            let work = move || {
                let mut value = None;
                let durable = store.tables()?.transact(&name, access, caller, &mut |transaction| {
                    value = step(transaction).ok();
                    if access == Access::Write { Ending::Commit } else { Ending::Discard }
                });
                Ok((durable, value))
            };
            let worked: Result<_> =
                tenant.store.on_table_thread(&tenant.name, access, caller, work).await?;
            let (durable, value) = worked?;
            durable.await?;
            Ok(value.expect("a transaction reports the error of any of its steps"))
        })
    }
}

impl Table {
    /// Reads a value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Op<Option<Vec<u8>>> {
        let (Self { tenant, name }, key) = (self.clone(), key.as_ref().to_vec());
        Op::new(|caller| async move {
            let (table, row) = (name.clone(), key.clone());
            let read = tenant.on_tables(Access::Read, move |tables| tables.get(&table, &row));
            let stored = read.start(caller).await?;
            tenant.values().read(&name, &key, stored)
        })
    }

    /// Reads the first `limit` keys and values in `range`, in byte order and as of one moment.
    pub fn range(&self, range: impl KeyRange, limit: usize) -> Op<Vec<(Vec<u8>, Vec<u8>)>> {
        let (Self { tenant, name }, bounds) = (self.clone(), range.key_bounds());
        Op::new(move |caller| async move {
            let table = name.clone();
            let read = tenant
                .on_tables(Access::Read, move |tables| tables.range(&table, bounds.clone(), limit));
            let stored = read.start(caller).await?;
            tenant.values().read_rows(&name, stored)
        })
    }
}
