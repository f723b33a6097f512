//! Paging through the archive. Each page has its own short snapshot.

use std::ops::ControlFlow;

use onceward_core::{Cursor, Error, ErrorKind, Page, Result, Scan, codec};

use crate::engine::Core;

/// Bounds the time of a page that selects little.
const PAGE_BLOCKS: usize = 8192;

impl Core {
    pub(crate) fn scan(&self, scan: &Scan) -> Result<Page> {
        let after = scan.after.as_ref().map(|cursor| codec::decode(&cursor.0)).transpose();
        let after = after
            .map_err(|_| Error::new(ErrorKind::InvalidInput, "the cursor is another store's"))?;
        if after.is_none() {
            self.checkpoint_all()?;
        }
        self.journal.check()?;
        let mut page = Page { records: Vec::new(), now: self.now(), next: None };
        let (mut blocks, mut bytes) = (0, 0);
        let snapshot = self.archive.snapshot()?;
        snapshot.directory(after, |key, summary| {
            let has_tenant = (scan.tenant.as_ref()).is_none_or(|tenant| {
                summary.tenants.iter().any(|(prefix, _)| **prefix == *tenant.prefix())
            });
            if has_tenant && (!scan.unfinished_only || summary.unfinished > 0) {
                for record in snapshot.listed_block(key)?.records()? {
                    if scan.selects(&record, page.now) {
                        bytes += record.usage().bytes;
                        page.records.push(record);
                    }
                }
            }
            blocks += 1;
            if blocks < PAGE_BLOCKS
                && bytes < Scan::PAGE_BYTES
                && page.records.len() < Scan::PAGE_RECORDS
            {
                return Ok(ControlFlow::Continue(()));
            }
            page.next = Some(Cursor(codec::encode(&key).as_slice().into()));
            Ok(ControlFlow::Break(()))
        })?;
        Ok(page)
    }
}
