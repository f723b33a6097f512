use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{ArgGroup, Parser, Subcommand};
use http::{HeaderName, HeaderValue, StatusCode};

use crate::failure::{EXIT_CODES, Exit, Result};
use crate::line::Status;

/// Inspects and mends onceward stores.
///
/// STORE is a store's directory, or the postgres:// or redis:// URL of a shared one. A store that a
/// service holds is reached through its admin socket.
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
    Stats(Location),
    /// Show one key
    Get {
        #[command(flatten)]
        key: Key,
        /// Show the stored result and recovery point too
        #[arg(long)]
        show_result: bool,
    },
    /// List keys, in no particular order
    List(List),
    /// Settle an abandoned or stuck key
    Resolve(Resolve),
    /// Remove all of a tenant's keys and table rows
    Purge {
        #[command(flatten)]
        location: Location,
        tenant: String,
    },
    /// Free expired records now
    Sweep(Location),
    /// Check every checksum and cross-reference
    Verify { dir: PathBuf },
    /// Copy a store into a new directory or an earlier backup. The copy is itself a store
    Backup { dir: PathBuf, dest: PathBuf },
    /// Rewrite a store that is not in use, to erase removed records and give their space back
    Compact { dir: PathBuf },
    /// Write every live record, with its result, as JSON Lines. Table rows are left out
    Export {
        #[command(flatten)]
        location: Location,
        /// A new file to write, in place of standard output
        file: Option<PathBuf>,
        #[command(flatten)]
        selection: Selection,
    },
    /// Insert the records of an export whose keys are absent. Creates the store if there is none
    Import {
        #[command(flatten)]
        location: Location,
        /// The file to read, in place of standard input
        file: Option<PathBuf>,
    },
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
}

impl From<PathBuf> for Location {
    fn from(store: PathBuf) -> Self {
        Self { store, namespace: None, root_certificates: None, max_result_bytes: None }
    }
}

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// Only this tenant's records
    #[arg(long)]
    pub(crate) tenant: Option<String>,
    /// Only completed and failed records, which no longer change
    #[arg(long)]
    pub(crate) finished: bool,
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
        if !self.base64 {
            return Ok(self.key.as_bytes().into());
        }
        let decoded = BASE64_STANDARD.decode(self.key.as_bytes());
        decoded.map_err(|error| Exit::Usage.because(format!("the key is not base64: {error}")))
    }
}

#[derive(clap::Args)]
pub(crate) struct List {
    #[command(flatten)]
    pub(crate) location: Location,
    /// Only this tenant's keys
    #[arg(long)]
    pub(crate) tenant: Option<String>,
    /// Only keys with this status
    #[arg(long, ignore_case = true)]
    pub(crate) status: Option<Status>,
    /// Only abandoned keys and keys in progress
    #[arg(long)]
    pub(crate) unfinished: bool,
    /// Only keys that have had their status this long, such as 90s, 10m or 2h
    #[arg(long, value_parser = duration, value_name = "TIME")]
    pub(crate) older_than: Option<Duration>,
    /// The most keys to list; 0 for all [default: 100, or all with --json]
    #[arg(long)]
    pub(crate) limit: Option<usize>,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("outcome").required(true))]
#[command(group = ArgGroup::new("payload").conflicts_with("forget").requires("form"))]
#[command(group = ArgGroup::new("form").conflicts_with("forget"))]
pub(crate) struct Resolve {
    #[command(flatten)]
    pub(crate) key: Key,
    /// The work succeeded: retries replay the result
    #[arg(long, group = "outcome", requires = "payload")]
    pub(crate) complete: bool,
    /// The work was refused for good: retries replay the result
    #[arg(long, group = "outcome", requires = "payload")]
    pub(crate) fail: bool,
    /// The work never happened: a retry runs it
    #[arg(long, group = "outcome")]
    pub(crate) forget: bool,
    /// The result. Say what reads it, with --http-status, --typed or --raw
    #[arg(long, group = "payload", value_name = "TEXT")]
    pub(crate) result: Option<OsString>,
    /// A file that holds the result, byte for byte
    #[arg(long, group = "payload", value_name = "FILE")]
    pub(crate) result_file: Option<PathBuf>,
    /// For a key of the HTTP layer: the status of the response, whose body is the result
    #[arg(long, value_name = "CODE", group = "form")]
    pub(crate) http_status: Option<StatusCode>,
    /// A header of that response, as "Name: value". May be repeated
    #[arg(long, requires = "http_status", value_parser = header)]
    pub(crate) header: Vec<(HeaderName, HeaderValue)>,
    /// For a key of `Tenant::run`: the result is JSON
    #[arg(long, group = "form")]
    pub(crate) typed: bool,
    /// For a key of `Tenant::claim`: the result is stored as it is
    #[arg(long, group = "form")]
    raw: bool,
    /// How long the result is kept, such as 72h [default: 24h]. A running service applies its own
    #[arg(long, value_parser = duration, value_name = "TIME")]
    pub(crate) ttl: Option<Duration>,
}

fn duration(text: &str) -> Result<Duration, jiff::Error> {
    let days = jiff::SpanRelativeTo::days_are_24_hours();
    text.parse::<jiff::Span>()?.to_duration(days)?.try_into()
}

fn header(
    text: &str,
) -> Result<(HeaderName, HeaderValue), Box<dyn std::error::Error + Send + Sync>> {
    let (name, value) = text.split_once(':').ok_or("expected \"Name: value\"")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}
