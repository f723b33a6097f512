//! What each tenant holds. Opening rebuilds it from the directory, so a crash cannot skew it.

use std::collections::BTreeMap;

use onceward_core::{Quota, RecordId, Result, TenantName, Usage};

#[derive(Default)]
pub(crate) struct UsageTable {
    pub(crate) total: Usage,
    /// One tenant's prefix, or nothing. Its usage is the total less `of_others`, so a store with one
    /// tenant never looks into the map.
    first: Box<[u8]>,
    of_others: Usage,
    /// The other tenants, by prefix. One that holds nothing has no entry.
    others: BTreeMap<Box<[u8]>, Usage>,
}

impl UsageTable {
    pub(crate) fn of_tenant(&self, tenant: &[u8]) -> Usage {
        if *self.first != *tenant {
            return self.others.get(tenant).copied().unwrap_or_default();
        }
        let mut usage = self.total;
        usage -= self.of_others;
        usage
    }

    pub(crate) fn by_tenant(&self) -> Vec<(String, Usage)> {
        let mut prefixes: Vec<_> = self.others.keys().chain([&self.first]).collect();
        prefixes.sort();
        let usages =
            prefixes.into_iter().map(|it| (TenantName::name_in(it).into(), self.of_tenant(it)));
        usages.filter(|(_, usage)| *usage != Usage::default()).collect()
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

    #[inline(always)]
    pub(crate) fn replace(&mut self, tenant: &[u8], old: Usage, new: Usage) {
        if *self.first != *tenant {
            self.replace_other(tenant, old, new);
        }
        self.total.replace(old, new);
    }

    fn replace_other(&mut self, tenant: &[u8], old: Usage, new: Usage) {
        match self.others.get_mut(tenant) {
            Some(usage) => {
                usage.replace(old, new);
                if *usage == Usage::default() {
                    self.others.remove(tenant);
                }
            }
            // The first tenant holds nothing, so this one takes its place.
            None if self.total == self.of_others => return self.first = tenant.into(),
            None if new == Usage::default() => {}
            None => drop(self.others.insert(tenant.into(), new)),
        }
        self.of_others.replace(old, new);
    }
}
