use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{ArgGroup, Parser, Subcommand};

use crate::failure::{EXIT_CODES, Exit, Result};
use crate::filter::{Filter, duration};
use crate::location::Location;
use crate::result_form::Reader;

/// Inspects and mends onceward stores.
///
/// STORE is a store's directory, or the postgres:// or redis:// URL of a shared one. A store that a
/// service holds is reached through that service.
#[derive(Parser)]
#[command(name = "onceward", version, after_help = EXIT_CODES)]
pub(crate) struct Args {
    /// Print JSON, one object a line
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Do not ask before anything destructive
    #[arg(long, short, global = true)]
    pub(crate) yes: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show what a store holds, and whether it takes new claims
    Stats {
        #[command(flatten)]
        location: Location,
        /// One line for each tenant
        #[arg(long)]
        by_tenant: bool,
        /// Read the whole store, to show each encryption key that is still needed
        #[arg(long, conflicts_with = "by_tenant")]
        encryption_keys: bool,
    },
    /// Show one key
    Get {
        #[command(flatten)]
        key: Key,
        /// Show the result too, or the stored request, steps and recovery point
        #[arg(long)]
        show_result: bool,
    },
    /// List keys, in no particular order
    List(List),
    /// Settle keys in doubt or in progress: one, those that match filters, or those in a file
    Resolve(Box<Resolve>),
    /// Remove a finished key, so that its work can be done again
    Forget(Key),
    /// Remove a key's result, or its stored request and its steps' values. The key stays used
    Erase(Key),
    /// Remove all of a tenant's keys and table rows
    Purge {
        #[command(flatten)]
        location: Location,
        tenant: String,
    },
    /// Free expired records and dead space, and finish erasures, now
    Sweep(Location),
    /// Check every checksum and cross-reference
    Verify { dir: PathBuf },
    /// Copy a store into a new directory or an earlier backup. The copy is itself a store
    Backup { dir: PathBuf, dest: PathBuf },
    /// Rewrite a store that is not in use, so that it holds no byte of anything removed
    Compact {
        dir: PathBuf,
        /// The store is on a network file system, and no other host opens it
        #[arg(long)]
        allow_network_file_system: bool,
    },
    /// Write every live record, with its result, as JSON Lines
    Export {
        #[command(flatten)]
        location: Location,
        /// A new file to write, in place of standard output
        file: Option<PathBuf>,
        #[command(flatten)]
        selection: Selection,
    },
    /// Insert the records and rows of an export that are absent. Creates the store if there is none
    Import(Import),
    /// Copy what is readable from a damaged store into a new one
    Salvage { dir: PathBuf, dest: PathBuf },
    /// Measure claims on a disk, beside the disk's own limit
    Bench {
        /// A directory on that disk. A scratch store is made in it, and removed
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// Seconds for each measurement
        #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=60))]
        seconds: u8,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// Only this tenant's records
    #[arg(long)]
    pub(crate) tenant: Option<String>,
    /// Only completed, failed and erased records, whose work has ended
    #[arg(long)]
    pub(crate) finished: bool,
    /// The rows of the callers' tables too. The store must not be in use
    #[arg(long)]
    pub(crate) tables: bool,
    /// Leave those rows behind. A store that has any needs this, --tables or --finished
    #[arg(long, conflicts_with = "tables")]
    pub(crate) without_tables: bool,
}

#[derive(clap::Args)]
pub(crate) struct Import {
    #[command(flatten)]
    pub(crate) location: Location,
    /// The file to read, in place of standard input
    pub(crate) file: Option<PathBuf>,
    /// The store's limit on transactions, if a row is over 1 MiB. A running service applies its own
    #[arg(long, value_name = "BYTES")]
    pub(crate) max_transaction_bytes: Option<usize>,
    #[command(flatten, next_help_heading = "What reads the results of lines from another system")]
    pub(crate) reader: Reader,
}

#[derive(clap::Args)]
pub(crate) struct Key {
    #[command(flatten)]
    pub(crate) location: Location,
    pub(crate) tenant: String,
    key: OsString,
    /// KEY is in base64, as --json shows a key that is not text
    #[arg(long)]
    base64: bool,
}

impl Key {
    pub(crate) fn bytes(&self) -> Result<Vec<u8>> {
        key_bytes(&self.key, self.base64)
    }
}

pub(crate) fn key_bytes(key: &OsStr, is_base64: bool) -> Result<Vec<u8>> {
    if !is_base64 {
        return Ok(key.as_bytes().into());
    }
    let decoded = BASE64_STANDARD.decode(key.as_bytes());
    decoded.map_err(|error| Exit::Usage.because(format!("the key is not base64: {error}")))
}

#[derive(clap::Args)]
pub(crate) struct List {
    #[command(flatten)]
    pub(crate) location: Location,
    #[command(flatten)]
    pub(crate) filter: Filter,
    /// The most keys to list; 0 for all [default: 100, or all with --json]
    #[arg(long)]
    pub(crate) limit: Option<usize>,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("outcome").required(true))]
#[command(group = ArgGroup::new("payload").conflicts_with_all(["forget", "retry"]).requires("form"))]
#[command(group = ArgGroup::new("form").conflicts_with_all(["forget", "retry"]))]
pub(crate) struct Resolve {
    #[command(flatten)]
    pub(crate) location: Location,
    #[arg(requires = "key", conflicts_with_all = ["only_tenant", "status", "given_up", "older_than", "label", "only_form"], required_unless_present_any = ["filter", "from"])]
    pub(crate) tenant: Option<String>,
    pub(crate) key: Option<OsString>,
    /// KEY is in base64, as --json shows a key that is not text
    #[arg(long, requires = "key")]
    pub(crate) base64: bool,
    /// The keys of this output of `list --json`, or - for standard input. A line's own `result`
    /// takes the place of --result
    #[arg(long, value_name = "FILE", conflicts_with_all = ["tenant", "filter"])]
    pub(crate) from: Option<PathBuf>,
    /// Check everything and show the keys, but change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// The work succeeded: retries replay the result
    #[arg(long, group = "outcome")]
    pub(crate) complete: bool,
    /// The work was refused for good: retries replay the result
    #[arg(long, group = "outcome")]
    pub(crate) fail: bool,
    /// The work never happened: a retry runs it
    #[arg(long, group = "outcome")]
    pub(crate) forget: bool,
    /// The work is still to be done: reconcilers get all their attempts at it again
    #[arg(long, group = "outcome")]
    pub(crate) retry: bool,
    /// With --forget: also keys that have saved steps, a recovery point or a stored request
    #[arg(long, requires = "forget")]
    pub(crate) even_with_progress: bool,
    /// The result. Say what reads it, with --http-status, --grpc-status, --typed or --raw
    #[arg(long, group = "payload", value_name = "TEXT")]
    pub(crate) result: Option<OsString>,
    /// A file that holds the result, byte for byte
    #[arg(long, group = "payload", value_name = "FILE")]
    pub(crate) result_file: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) reader: Reader,
    /// Keep the result for this long, such as 72h, if that is longer than its claim's TTL
    #[arg(long, value_parser = duration, value_name = "TIME")]
    pub(crate) ttl: Option<Duration>,
    #[command(
        flatten,
        next_help_heading = "Filters, which choose keys in doubt unless they ask for others"
    )]
    pub(crate) filter: Filter,
}

impl Resolve {
    pub(crate) fn stores_result(&self) -> bool {
        self.complete || self.fail
    }
}
