//! A shard's keys whose newest change is not archived yet, and its open claims.

use std::sync::Arc;

use event_listener::Event;
use hashbrown::HashTable;
use onceward_core::{Blob, Record, RecordId, Standing, Ticket, Timestamp, Write, codec};

use crate::log::{Change, Extent, Log, id_in};
use crate::shard::KeyHash;

/// A key's newest change.
pub(crate) struct Hot {
    hash: KeyHash,
    home: Home,
    /// `None` for a removal.
    pub(crate) standing: Option<Standing>,
    ticket: Ticket,
    /// Kept from the first duplicate for the next.
    decoded: Option<Arc<Record>>,
    /// Duplicates that wait for this record to change.
    pub(crate) watchers: Option<Event>,
}

enum Home {
    Log(Extent),
    /// An open claim stays hot after its checkpoint, for as long as it is open.
    Own(Blob),
}

impl Hot {
    fn is(&self, change: &Change) -> bool {
        matches!(&self.home, Home::Log(extent) if *extent == change.extent)
    }
}

#[derive(Default)]
struct Logs {
    open: Log,
    /// What the running checkpoint reads without the shard's lock.
    frozen: Option<Arc<Log>>,
    spare: Log,
}

impl Logs {
    fn encoded<'a>(&'a self, hot: &'a Hot) -> &'a [u8] {
        match (&hot.home, &self.frozen) {
            (Home::Own(encoded), _) => encoded,
            (Home::Log(extent), Some(frozen)) if !self.open.holds(extent) => frozen.bytes(extent),
            (Home::Log(extent), _) => self.open.bytes(extent),
        }
    }

    fn is_of_key(&self, hot: &Hot, hash: KeyHash, id: &[u8]) -> bool {
        hot.hash == hash && id_in(self.encoded(hot)) == id
    }
}

#[derive(Default)]
pub(crate) struct HotKeys {
    table: HashTable<Hot>,
    logs: Logs,
}

impl HotKeys {
    pub(crate) fn get(&self, hash: KeyHash, id: &RecordId) -> Option<&Hot> {
        self.table.find(hash.for_table(), |hot| self.logs.is_of_key(hot, hash, id.as_bytes()))
    }

    pub(crate) fn get_mut(&mut self, hash: KeyHash, id: &RecordId) -> Option<&mut Hot> {
        self.table.find_mut(hash.for_table(), |hot| self.logs.is_of_key(hot, hash, id.as_bytes()))
    }

    /// The key's record, and the ticket that an answer about it must wait for.
    pub(crate) fn read(
        &mut self,
        hash: KeyHash,
        id: &RecordId,
    ) -> Option<(Option<Arc<Record>>, Ticket)> {
        let Self { table, logs } = self;
        let hot =
            table.find_mut(hash.for_table(), |hot| logs.is_of_key(hot, hash, id.as_bytes()))?;
        if hot.decoded.is_none() && hot.standing.is_some() {
            hot.decoded = Some(decode(logs.encoded(hot)).into());
        }
        Some((hot.decoded.clone(), hot.ticket))
    }

    /// When the owner of the oldest claim that is held at `now` took it.
    pub(crate) fn oldest_claim(&self, now: Timestamp) -> Option<Timestamp> {
        let held = self.table.iter().filter(|hot| hot.standing.is_some_and(|it| it.is_held(now)));
        held.filter_map(|hot| decode(self.logs.encoded(hot)).claimed()).min()
    }

    pub(crate) fn prefetch_room(&self, write: &Write) {
        self.logs.open.prefetch_room(write);
    }

    /// Logs a change, and makes it its key's newest. Returns the one before.
    pub(crate) fn put(
        &mut self,
        encoded: &[u8],
        change: impl FnOnce(Extent) -> Change,
    ) -> Option<Hot> {
        let Self { table, logs } = self;
        let Change { hash, ticket, standing, ref extent, .. } = *logs.open.push(encoded, change);
        let home = Home::Log(extent.clone());
        let new = Hot { hash, home, standing, ticket, decoded: None, watchers: None };
        if let Some(hot) =
            table.find_mut(hash.for_table(), |hot| logs.is_of_key(hot, hash, id_in(encoded)))
        {
            return Some(std::mem::replace(hot, new));
        }
        table.insert_unique(hash.for_table(), new, |hot| hot.hash.for_table());
        None
    }

    /// Sets the changes up to `cut` aside for a checkpoint, if there are any.
    pub(crate) fn freeze(&mut self, cut: Ticket) -> Option<Arc<Log>> {
        let Logs { open, frozen, spare } = &mut self.logs;
        Some(frozen.insert(open.take_through(cut, spare)?.into()).clone())
    }

    /// Drops a frozen change, unless a newer one has taken its place.
    pub(crate) fn evict(&mut self, change: &Change) -> bool {
        let found = self.table.find_entry(change.hash.for_table(), |hot| hot.is(change));
        found.map(|entry| entry.remove()).is_ok()
    }

    /// Lets a frozen change outlive its log, unless a newer one has taken its place.
    pub(crate) fn retain(&mut self, change: &Change, encoded: &Blob) {
        if let Some(hot) = self.table.find_mut(change.hash.for_table(), |hot| hot.is(change)) {
            hot.home = Home::Own(encoded.clone());
        }
    }

    /// Takes `frozen` back. Each key's newest change in it must have been evicted or retained.
    pub(crate) fn thaw(&mut self, frozen: Arc<Log>) {
        self.logs.frozen = None;
        self.logs.spare = Arc::into_inner(frozen).map(Log::recycled).unwrap_or_default();
    }
}

pub(crate) fn decode(encoded: &[u8]) -> Record {
    codec::decode(encoded).expect("this process encoded it")
}
