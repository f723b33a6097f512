//! The table's name, and setting it up.

use std::sync::Arc;

use onceward::{Error, ErrorKind, Result};
use onceward_remote::Tried;

use crate::driver::{Statement, Value};
use crate::limiter::{Limiter, Share};

const VERSION: u64 = 1;
/// Leaves room for `_version` and the suffixes of indexes in PostgreSQL's 63 bytes.
const NAME_BYTES_MAX: usize = 48;
/// The advisory lock that replicas take turns under: "onceward" in ASCII.
const SET_UP_LOCK: i64 = i64::from_be_bytes(*b"onceward");

/// A checked name, as it stands between double quotes in SQL.
pub(crate) struct Table(String);

/// The quoted names of the store's two tables, with their schema. They mean the same under every
/// `search_path`.
pub(crate) struct Located {
    pub(crate) records: String,
    pub(crate) versions: String,
}

fn statement(sql: String) -> Statement {
    Statement::new(&sql.into(), [])
}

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

    pub(crate) fn schema_sql(&self) -> String {
        include_str!("../schema/1.sql").replace(Self::DEFAULT, &self.0)
    }

    /// The quoted schema, and the name within it. Unless it was given, the schema is the one in
    /// which the `search_path` finds the table, or else would create it.
    async fn locate(&self, limiter: &Arc<Limiter>) -> Tried<(String, &str)> {
        if let Some((schema, name)) = self.0.split_once("\".\"") {
            return Ok((format!("\"{schema}\""), name));
        }
        let name = &self.0;
        let find = format!(
            "SELECT convert_to(quote_ident(coalesce((
                 SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
                 WHERE pg_class.oid = to_regclass('\"{name}_version\"')
             ), current_schema())), 'UTF8')"
        );
        let row = limiter.query_one(statement(find)).await?;
        let schema = row.optional_bytes(0)?.ok_or_else(|| {
            let message = format!(
                "the table {name} is missing, and the search_path has no schema that this role may \
                 use; give the table as `schema.name`"
            );
            Error::new(ErrorKind::NotAStore, message)
        })?;
        Ok((String::from_utf8_lossy(schema).into(), name))
    }

    pub(crate) async fn set_up(&self, limiter: &Arc<Limiter>, may_create: bool) -> Tried<Located> {
        let (schema, name) = self.locate(limiter).await?;
        let [records, versions] = ["", "_version"].map(|end| format!("{schema}.\"{name}{end}\""));
        let exists = || {
            let sql = "SELECT to_regclass(convert_from($1, 'UTF8')) IS NOT NULL";
            Statement::new(&sql.into(), [Value::Bytes(versions.as_bytes().into())])
        };
        if may_create && !limiter.query_one(exists()).await?.bool(0)? {
            // This connection may have another path, and another replica may have been first.
            let create = format!(
                "DO $onceward$ BEGIN PERFORM pg_advisory_xact_lock({SET_UP_LOCK});
                 SET LOCAL search_path = {schema};\n{}
                 EXCEPTION WHEN duplicate_table THEN NULL; END $onceward$",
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
            Some(VERSION) => return Ok(Located { records, versions }),
            Some(newer @ VERSION..) => {
                (ErrorKind::NewerFormat, format!("is {newer}; this release knows {VERSION}"))
            }
            _ => (ErrorKind::NotAStore, "is missing".into()),
        };
        Err(Error::new(kind, format!("the schema version in {versions} {fault}")).into())
    }
}
