//! What a process needs of its engine to serve the store to others.

use std::collections::BTreeSet;

use onceward_core::{Backend, EncryptionMark, ProcessId, Result};

use super::Engine;
use crate::base::config::Config;
use crate::base::identity::Identity;

impl Engine {
    /// Its settings.
    pub fn config(&self) -> &Config {
        &self.state.store.config
    }

    /// What tells this store from others.
    pub fn identity(&self) -> Identity {
        self.state.store.identity
    }

    /// The largest write that its journal takes.
    pub fn write_bytes_max(&self) -> u64 {
        self.state.store.keyspace.journal.entry_bytes_max()
    }

    /// Fails once the store has stopped.
    pub fn check(&self) -> Result<()> {
        self.state.store.keyspace.journal.check()
    }

    /// The other processes that were alive when it opened, and whose claims it left open.
    pub fn guests_at_opening(&self) -> &BTreeSet<ProcessId> {
        &self.state.store.guests
    }

    /// Abandons the claims of a process that is dead. That needs no write, because the next opening
    /// would abandon them too.
    pub fn end_claims_of(&self, dead: ProcessId) {
        let keyspace = &self.state.store.keyspace;
        for claim in keyspace.open_claims(|claim| claim.version.token.process() == dead) {
            keyspace.end_lease(&claim.id, claim.version.token);
        }
    }

    /// Does to the store's mark what an opening would.
    pub fn mark_encryption(&self, mark: EncryptionMark) -> Result<()> {
        let encrypts = mark.applied_to(self.encrypts());
        if encrypts == self.encrypts() {
            return Ok(());
        }
        self.state.stop_on_fault(|| self.state.store.upkeep.set_encrypts(encrypts))
    }
}
