//! What each tenant holds. Opening rebuilds it from the directory, so a crash cannot skew it.

use std::collections::BTreeMap;

use onceward_core::{Quota, RecordId, Result, TenantName, Usage};

#[derive(Default)]
pub(crate) struct UsageTable {
    /// By tenant prefix. A tenant that holds nothing has no entry.
    tenants: BTreeMap<Box<[u8]>, Usage>,
    pub(crate) total: Usage,
}

impl UsageTable {
    pub(crate) fn of_tenant(&self, tenant: &[u8]) -> Usage {
        self.tenants.get(tenant).copied().unwrap_or_default()
    }

    pub(crate) fn by_tenant(&self) -> Vec<(String, Usage)> {
        self.tenants
            .iter()
            .map(|(prefix, &usage)| (TenantName::name_in(prefix).into(), usage))
            .collect()
    }

    /// Refuses a claim at the tenant's quota or the store's cap. `replaced` is the record that
    /// would give way to it.
    pub(crate) fn admit(
        &self,
        id: &RecordId,
        quota: Quota,
        cap: Quota,
        replaced: Usage,
    ) -> Result<()> {
        let without_replaced = |mut usage: Usage| {
            usage -= replaced;
            usage
        };
        if !quota.is_unlimited() {
            quota.admit(without_replaced(self.of_tenant(id.tenant_prefix())), || {
                format!("tenant {:?}", id.tenant())
            })?;
        }
        cap.admit(without_replaced(self.total), || "the store".into())
    }

    pub(crate) fn replace(&mut self, tenant: &[u8], old: Usage, new: Usage) {
        self.total += new;
        self.total -= old;
        match self.tenants.get_mut(tenant) {
            Some(usage) => {
                *usage += new;
                *usage -= old;
                if *usage == Usage::default() {
                    self.tenants.remove(tenant);
                }
            }
            None if new == Usage::default() => {}
            None => drop(self.tenants.insert(tenant.into(), new)),
        }
    }
}
