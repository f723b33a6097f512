//! The arguments that say where a store is, and how to open it.

use std::path::PathBuf;

#[derive(clap::Args)]
pub(crate) struct Location {
    /// A directory, or a URL
    pub(crate) store: PathBuf,
    /// The PostgreSQL table or the Redis prefix, if it is not the default
    #[arg(long, value_name = "NAME")]
    pub(crate) namespace: Option<String>,
    /// A PEM file of root certificates to check the server against, in place of the system's
    #[arg(long, value_name = "FILE")]
    pub(crate) root_certificates: Option<PathBuf>,
    /// The store's limit on results, if it was raised. A running service applies its own
    #[arg(long, value_name = "BYTES")]
    pub(crate) max_result_bytes: Option<usize>,
    /// The store's encryption keys: one in hex on each line, the current one first. What a running
    /// service stores, it encrypts with its own
    #[arg(long, value_name = "FILE")]
    pub(crate) key_file: Option<PathBuf>,
    /// Import into a server that is known not to sync, whose crash can lose the keys
    #[arg(long)]
    pub(crate) allow_unsynced: bool,
    /// Write to a store on a network file system that no other host opens
    #[arg(long)]
    pub(crate) allow_network_file_system: bool,
}

impl From<PathBuf> for Location {
    fn from(store: PathBuf) -> Self {
        Self {
            store,
            namespace: None,
            root_certificates: None,
            max_result_bytes: None,
            key_file: None,
            allow_unsynced: false,
            allow_network_file_system: false,
        }
    }
}
