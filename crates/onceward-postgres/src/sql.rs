//! The statements. They store and compare; the rules are in onceward-core.

use onceward_core::{Expect, Scan, Swap, Timestamp, Version};
use onceward_remote::Row;

use crate::connection::Parameter;
use crate::schema::Table;

/// The server's clock. A double holds microseconds exactly until the year 2255.
const NOW: &str = "(date_part('epoch', statement_timestamp()) * 1e6)::bigint";
pub(crate) const TALLY_ROWS: usize = 5000;

pub(crate) struct Statements {
    pub(crate) load: String,
    insert: String,
    /// Takes the parameters of `insert`.
    pub(crate) replace_expired: String,
    update: [String; 2],
    delete: [String; 2],
    pub(crate) scan: String,
    pub(crate) tally: String,
    pub(crate) sweep: String,
}

impl Statements {
    pub(crate) fn new(table: &Table) -> Self {
        let table = table.quoted();
        let (page_rows, page_bytes) = (Scan::PAGE_RECORDS, Scan::PAGE_BYTES);
        let live =
            format!("SELECT written_at, record FROM {table} WHERE id = $1 AND expires_at > {NOW}");
        let columns = "token, step, written_at, held_until, expires_at, claimed_at, unfinished, bytes, record";
        let values = format!(
            "$2::bytea, $3::bigint, coalesce($4, {NOW}), {NOW} + $5, coalesce($4, {NOW}) + $6, \
             $7::bigint, $8::boolean, $9::bigint, $10::bytea"
        );
        let insert = format!(
            "INSERT INTO {table} AS old (id, {columns}) VALUES ($1, {values}) ON CONFLICT (id)"
        );
        // For `Expect::Version` and `Expect::Held`, with the parameters that hold the version.
        let conditions = |token: &str, step: &str| {
            [format!("step = {step} AND expires_at"), format!("step < {step} AND held_until")]
                .map(|rest| format!("id = $1 AND token = {token} AND {rest} > {NOW}"))
        };
        // `$1` and `$2` bound the ids, so that a tenant's pages read only its part of the index.
        let next_rows = format!("FROM {table} WHERE id > $1 AND id < $2 ORDER BY id");
        Self {
            load: format!(
                "SELECT {NOW}, written_at, record FROM (SELECT) one LEFT JOIN ({live}) live ON true"
            ),
            // Returning the row in the way from the same statement would slow every fresh claim.
            insert: format!("{insert} DO NOTHING RETURNING {NOW}"),
            replace_expired: format!(
                "{insert} DO UPDATE SET ({columns}) = ({values}) WHERE old.expires_at <= {NOW} RETURNING {NOW}"
            ),
            update: conditions("$11", "$12").map(|condition| {
                format!(
                    "UPDATE {table} SET ({columns}) = ({values}) WHERE {condition} RETURNING {NOW}"
                )
            }),
            delete: conditions("$2", "$3")
                .map(|condition| format!("DELETE FROM {table} WHERE {condition} RETURNING {NOW}")),
            scan: format!(
                "SELECT {NOW}, written_at, CASE WHEN wanted THEN record END, id, read FROM (
                     SELECT *, count(*) OVER () AS read,
                         sum(bytes * wanted::int) OVER (ORDER BY id) - bytes * wanted::int AS before
                     FROM (
                         SELECT id, written_at, record, bytes,
                             expires_at > {NOW} AND (unfinished OR NOT $3) AS wanted
                         {next_rows} LIMIT {page_rows}
                     ) page
                 ) weighed WHERE before < {page_bytes} ORDER BY id"
            ),
            tally: format!(
                "SELECT {NOW}, id, CASE WHEN expires_at > {NOW} THEN bytes END,
                     CASE WHEN held_until > {NOW} THEN coalesce(claimed_at, written_at) END
                 {next_rows} LIMIT {TALLY_ROWS}"
            ),
            sweep: format!(
                "WITH swept AS (
                     DELETE FROM {table} WHERE id = ANY (ARRAY (
                         SELECT id FROM {table} WHERE expires_at <= {NOW}
                         ORDER BY expires_at LIMIT {page_rows} FOR UPDATE SKIP LOCKED
                     )) RETURNING 1
                 ) SELECT count(*) FROM swept"
            ),
        }
    }

    /// The statement for a swap, and its parameters. It returns the server's time if it wrote.
    pub(crate) fn swap<'a>(&self, values: &'a Values<'a>) -> (&str, Vec<Parameter<'a>>) {
        let mut parameters: Vec<Parameter<'a>> = vec![&values.id];
        if let Some(row) = &values.row {
            let [written_at, held_for, kept_for, claimed_at, bytes] = &row.numbers;
            parameters.extend::<[Parameter<'a>; 9]>([
                &row.version.token,
                &row.version.step,
                written_at,
                held_for,
                kept_for,
                claimed_at,
                &row.unfinished,
                bytes,
                &row.body,
            ]);
        }
        let Some(expected) = &values.expected else { return (&self.insert, parameters) };
        parameters.extend::<[Parameter<'a>; 2]>([&expected.token, &expected.step]);
        let statements = if values.row.is_some() { &self.update } else { &self.delete };
        (&statements[usize::from(values.by_owner)], parameters)
    }
}

/// A swap in PostgreSQL's types.
pub(crate) struct Values<'a> {
    id: &'a [u8],
    row: Option<RowValues>,
    expected: Option<VersionValues>,
    by_owner: bool,
}

struct RowValues {
    version: VersionValues,
    numbers: [Option<i64>; 5],
    unfinished: bool,
    body: Vec<u8>,
}

struct VersionValues {
    token: Vec<u8>,
    step: i64,
}

impl From<Version> for VersionValues {
    fn from(version: Version) -> Self {
        Self { token: version.token.0.into(), step: version.step.cast_signed() }
    }
}

impl<'a> Values<'a> {
    pub(crate) fn of(swap: &'a Swap) -> Self {
        let row = Row::of(&swap.write).map(|row| RowValues {
            version: row.version.into(),
            numbers: [
                row.written_at.map(Timestamp::as_micros),
                row.held_for.map(|span| span.as_micros()),
                Some(row.kept_for.as_micros()),
                row.claimed_at.map(Timestamp::as_micros),
                Some(row.bytes),
            ]
            .map(|number| number.map(u64::cast_signed)),
            unfinished: row.unfinished,
            body: row.body,
        });
        let (expected, by_owner) = match swap.expect {
            Expect::Vacant => (None, false),
            Expect::Version(version) => (Some(version.into()), false),
            Expect::Held(version) => (Some(version.into()), true),
        };
        Self { id: swap.write.id().as_bytes(), row, expected, by_owner }
    }
}
