//! A tenant's writing transactions run one at a time. No two tenants share a lock.

use std::collections::HashMap;
use std::sync::Arc;

use onceward_core::TenantName;

use crate::base::sync::Mutex;

/// Holds a lock for each tenant that has or awaits a turn.
#[derive(Default)]
pub(crate) struct Turns(parking_lot::Mutex<HashMap<TenantName, Arc<Mutex<()>>>>);

impl Turns {
    pub(crate) fn take<T>(&self, tenant: &TenantName, work: impl FnOnce() -> T) -> T {
        let lock = self.0.lock().entry(tenant.clone()).or_default().clone();
        let turn = lock.lock();
        let value = work();
        drop(turn);
        let mut locks = self.0.lock();
        drop(lock);
        if locks.get(tenant).is_some_and(|lock| Arc::strong_count(lock) == 1) {
            locks.remove(tenant);
        }
        value
    }
}
