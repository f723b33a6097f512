//! How a table or a prefix knows that it encrypts: by a record whose tenant has no name. No caller
//! can name that tenant, and listings and counts leave it out.

use onceward_core::{
    EncryptionMark, Expect, Record, RecordId, Span, State, StoredFingerprint, Swap, TenantName,
    Timestamp, Token, Version, Write,
};

use crate::server::{Prospect, Server, Tried};

pub(crate) fn is_mark(id: &RecordId) -> bool {
    id.tenant().is_empty()
}

/// Sets or clears the mark as asked, and says whether it is set.
pub(crate) async fn apply(server: &impl Server, wanted: EncryptionMark) -> Tried<bool> {
    let id = TenantName::new("")?.id(b"encrypts");
    let found = server.load(&id).await?.record;
    let is_set = wanted.applied_to(found.is_some());
    let swap = match found {
        None if is_set => Swap::new(Expect::Vacant, Write::Put(mark(id))),
        Some(mark) if !is_set => Swap::new(Expect::Version(mark.version), Write::Remove(id)),
        _ => return Ok(is_set),
    };
    // If it is refused, another replica has just done the same.
    server.swap(&swap, Prospect::Open).await.and(Ok(is_set))
}

fn mark(id: RecordId) -> Record {
    Record {
        id,
        version: Version::first(Token([0; 16])),
        fingerprint: StoredFingerprint::Unknown,
        attempt: 1,
        created_at: None,
        written_at: Timestamp::default(),
        keep: Span::MAX,
        state: State::Completed([].as_slice().into()),
        extras: None,
    }
}
