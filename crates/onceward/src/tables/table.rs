use std::sync::Arc;

use onceward_core::{Access, Ending, Error, Result, TenantName};

use crate::base::op::Op;
use crate::state::store::StoreState;
use crate::tables::range::KeyRange;
use crate::tables::thread::IfDropped;
use crate::tables::transaction::Values;

/// One of a tenant's own tables, for reading. Only
/// [`Claim::complete_with`](crate::Claim::complete_with) writes to it, and its rows do not expire.
#[derive(Clone, Debug)]
pub struct Table {
    pub(crate) store: Arc<StoreState>,
    pub(crate) tenant: TenantName,
    pub(crate) name: String,
}

impl StoreState {
    /// Runs `work` on the tenant's tables, and answers once what it saw and wrote is durable.
    pub(crate) fn on_tables<T: Send + 'static>(
        self: &Arc<Self>,
        tenant: &TenantName,
        access: Access,
        work: impl Fn(&mut dyn onceward_core::Transaction) -> Result<T> + Send + 'static,
    ) -> Op<T> {
        let (store, tenant) = (self.clone(), tenant.clone());
        Op::new(move |caller| async move {
            let (own_store, name) = (store.clone(), tenant.clone());
            let transact = move || {
                let mut value = None;
                let durable =
                    own_store.tables()?.transact(&name, access, caller, &mut |transaction| {
                        value = work(transaction).ok();
                        if access == Access::Write { Ending::Commit } else { Ending::Discard }
                    });
                Ok::<_, Error>((durable, value))
            };
            let (durable, value) = store
                .on_table_thread(&tenant, (access, IfDropped::Cancel), caller, transact)
                .await??;
            durable.await?;
            Ok(value.expect("a transaction reports the error of any of its reads and writes"))
        })
    }
}

impl Table {
    /// Reads a value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Op<Option<Vec<u8>>> {
        let (Self { store, tenant, name }, key) = (self.clone(), key.as_ref().to_vec());
        Op::new(|caller| async move {
            let (table, row) = (name.clone(), key.clone());
            let read =
                store.on_tables(&tenant, Access::Read, move |tables| tables.get(&table, &row));
            let stored = read.start(caller).await?;
            Values { encryption: &store.encryption, tenant: &tenant }.read(&name, &key, stored)
        })
    }

    /// Reads the first `limit` keys and values in `range`, in byte order and as of one moment.
    pub fn range(&self, range: impl KeyRange, limit: usize) -> Op<Vec<(Vec<u8>, Vec<u8>)>> {
        let (Self { store, tenant, name }, bounds) = (self.clone(), range.key_bounds());
        Op::new(move |caller| async move {
            let table = name.clone();
            let read = store.on_tables(&tenant, Access::Read, move |tables| {
                tables.range(&table, bounds.clone(), limit)
            });
            let stored = read.start(caller).await?;
            Values { encryption: &store.encryption, tenant: &tenant }.read_rows(&name, stored)
        })
    }
}
