//! The table's name, and setting it up.

use std::sync::Arc;

use onceward::{Error, ErrorKind, Result};
use onceward_remote::Tried;

use crate::Statement;
use crate::limiter::{Limiter, Share};

const VERSION: u64 = 1;
/// Leaves room for `_version` and the suffixes of indexes in PostgreSQL's 63 bytes.
const NAME_BYTES_MAX: usize = 48;
/// The advisory lock that replicas take turns under: "onceward" in ASCII.
const SET_UP_LOCK: i64 = i64::from_be_bytes(*b"onceward");

/// A checked name, as it stands between double quotes in SQL.
pub(crate) struct Table(String);

impl Table {
    pub(crate) const DEFAULT: &str = "onceward_records";

    pub(crate) fn new(name: &str) -> Result<Self> {
        let parts: Vec<_> = name.split('.').collect();
        let is_plain = |part: &&str| {
            (1..=NAME_BYTES_MAX).contains(&part.len())
                && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        };
        if parts.len() > 2 || !parts.iter().all(is_plain) {
            let message = format!(
                "the table {name:?} must be `name` or `schema.name`, each of 1 to \
                 {NAME_BYTES_MAX} lower-case letters, digits and underscores"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self(parts.join("\".\"")))
    }

    pub(crate) fn quoted(&self) -> String {
        format!("\"{}\"", self.0)
    }

    pub(crate) fn schema_sql(&self) -> String {
        include_str!("../schema/1.sql").replace(Self::DEFAULT, &self.0)
    }

    pub(crate) async fn set_up(&self, limiter: &Arc<Limiter>, may_create: bool) -> Tried<()> {
        let versions = format!("\"{}_version\"", self.0);
        let statement = |sql: String| Statement::new(&sql.into(), []);
        let exists = || statement(format!("SELECT to_regclass('{versions}') IS NOT NULL"));
        if may_create && !limiter.query_one(exists()).await?.bool(0)? {
            // Another replica may have been first.
            let create = format!(
                "DO $$ BEGIN PERFORM pg_advisory_xact_lock({SET_UP_LOCK});\n{}
                 EXCEPTION WHEN duplicate_table THEN NULL; END $$",
                self.schema_sql()
            );
            limiter.query(Share::All, statement(create)).await?;
        }
        let mut version = None;
        if limiter.query_one(exists()).await?.bool(0)? {
            let newest = statement(format!("SELECT max(version)::bigint FROM {versions}"));
            version = limiter.query_one(newest).await?.optional_number(0)?;
        }
        let (kind, fault) = match version {
            Some(VERSION) => return Ok(()),
            Some(newer @ VERSION..) => {
                (ErrorKind::NewerFormat, format!("is {newer}; this release knows {VERSION}"))
            }
            _ => (ErrorKind::NotAStore, "is missing".into()),
        };
        Err(Error::new(kind, format!("the schema version in {versions} {fault}")).into())
    }
}
