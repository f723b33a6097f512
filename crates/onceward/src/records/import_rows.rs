//! Inserting the rows of an export.

use std::sync::Arc;

use onceward_core::{Access, Blob, Result, RowValue, TenantName};
use serde::{Deserialize, Serialize};

use crate::base::op::Op;
use crate::codec::encryption::RowPlace;
use crate::records::import::Imported;
use crate::state::store::StoreState;

/// A row of one of a tenant's tables, with its value as it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct StoredRow {
    pub table: String,
    pub key: Blob,
    pub value: Blob,
}

impl StoreState {
    /// Inserts the rows that are absent, in one transaction. Like [`import`](crate::Store::import),
    /// it encrypts what it can read with the current key, and keeps other ciphertext as it is.
    pub(crate) fn import_rows(
        self: &Arc<Self>,
        tenant: &TenantName,
        mut rows: Vec<StoredRow>,
    ) -> Op<Imported> {
        let (encryption, mut not_decrypted) = (&self.encryption, 0);
        for row in &mut rows {
            let place = RowPlace { table: &row.table, id: tenant.id(&row.key) };
            let is_clear_text = RowValue::decode(&row.value).encrypted_with.is_none();
            if let Err(refusal) = self.check_clear_text(is_clear_text) {
                return Op::new(|_| async { Err(refusal) });
            }
            if let Ok(plain) = encryption.decrypt_row(&place, &row.value) {
                row.value = (*encryption.encrypt_row(&place, &plain)).into();
            } else {
                not_decrypted += 1;
            }
        }
        self.on_tables(tenant, Access::Write, move |transaction| -> Result<_> {
            let mut imported = Imported { not_decrypted, ..Imported::default() };
            for StoredRow { table, key, value } in &rows {
                if transaction.get(table, key)?.is_some() {
                    imported.present += 1;
                } else {
                    transaction.set(table, key, Some(value))?;
                    imported.inserted += 1;
                }
            }
            Ok(imported)
        })
    }
}
