//! Finding a key's newest record, hot or archived.

use std::sync::Arc;

use onceward_core::{Record, RecordId, Result, Seen, Standing, Ticket, Timestamp};

use crate::archive::BlockKey;
use crate::catalog::BlockHandle;
use crate::engine::Core;
use crate::fault::damaged;
use crate::shard::{KeyHash, Shard};
use crate::sync::MutexGuard;

type Place = (BlockHandle, BlockKey);

/// A key's state, which stays current for as long as this holds the shard's lock.
pub(crate) struct Located<'a> {
    pub(crate) shard: MutexGuard<'a, Shard>,
    pub(crate) hash: KeyHash,
    pub(crate) archived: Option<(Place, Arc<Record>)>,
}

impl Located<'_> {
    /// The stored record's standing, expired or not.
    pub(crate) fn standing(&self, id: &RecordId) -> Option<Standing> {
        match self.shard.hot.get(self.hash, id) {
            Some(hot) => hot.standing,
            None => self.archived.as_ref().map(|(_, record)| record.standing()),
        }
    }

    /// The stored record, expired or not, and the ticket that an answer about it must wait for.
    pub(crate) fn stored(&mut self, id: &RecordId) -> (Option<Arc<Record>>, Ticket) {
        let archived =
            || (self.archived.as_ref().map(|(_, record)| record.clone()), Ticket::default());
        self.shard.hot.read(self.hash, id).unwrap_or_else(archived)
    }

    pub(crate) fn seen(&mut self, id: &RecordId, now: Timestamp) -> (Seen, Ticket) {
        let (stored, ticket) = self.stored(id);
        (Seen { record: stored.filter(|record| now < record.expires_at()), now }, ticket)
    }
}

impl Core {
    /// Whether the shard alone can tell the key's state, as it can for a new or a recent key.
    pub(crate) fn is_in_memory(shard: &Shard, hash: KeyHash, id: &RecordId) -> bool {
        shard.hot.get(hash, id).is_some() || shard.candidates(hash).next().is_none()
    }

    /// Finds the key, and lets go of the shard while it reads the disk.
    pub(crate) fn locate<'a>(
        &'a self,
        mut shard: MutexGuard<'a, Shard>,
        hash: KeyHash,
        id: &RecordId,
    ) -> Result<Located<'a>> {
        while !Self::is_in_memory(&shard, hash, id) {
            let places = self.places(&shard, hash);
            drop(shard);
            let found = self.read_archived(&places, hash, id);
            shard = self.shards.lock(hash);
            // Block keys are never reused and blocks only lose records. So if the index says the
            // same as before, what was read is current, and a failure was no race with a sweep.
            if shard.hot.get(hash, id).is_none() && self.places(&shard, hash) == places {
                return match found {
                    Ok(archived) => Ok(Located { shard, hash, archived }),
                    Err(error) => {
                        drop(shard);
                        Err(self.archive_failed(error))
                    }
                };
            }
        }
        Ok(Located { shard, hash, archived: None })
    }

    pub(crate) fn places(&self, shard: &Shard, hash: KeyHash) -> Vec<Place> {
        let catalog = self.catalog.read();
        let mut places: Vec<_> =
            shard.candidates(hash).map(|handle| (handle, catalog.key(handle))).collect();
        places.sort_unstable_by_key(|&(_, key)| key);
        places
    }

    fn read_archived(
        &self,
        places: &[Place],
        hash: KeyHash,
        id: &RecordId,
    ) -> Result<Option<(Place, Arc<Record>)>> {
        let snapshot = self.archive.snapshot()?;
        for &place in places {
            let block = snapshot.listed_block(place.1)?;
            if let Some(record) = block.find(id)? {
                return Ok(Some((place, record.into())));
            }
            let collides =
                |other: &Record| self.shards.collide(self.shards.hash(other.id.as_bytes()), hash);
            if !block.records()?.iter().any(collides) {
                return Err(damaged(
                    self.archive.path(),
                    "a block lacks a record that its directory row lists",
                ));
            }
        }
        Ok(None)
    }
}
