//! The statements. They store and compare; the rules are in onceward-core.

use onceward_core::{Expect, Scan, Span, Swap, Timestamp, Version};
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
    /// These two take arrays: ids, tokens, steps, `held_for`, `kept_for`, bytes and records.
    pub(crate) claim_many: String,
    pub(crate) complete_many: String,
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
            // The look-up keeps it from waiting for a locked row, and the order from a deadlock.
            claim_many: format!(
                "INSERT INTO {table} (id, {columns})
                 SELECT id, token, step, {NOW}, {NOW} + held_for, {NOW} + kept_for, NULL, true, bytes, record
                 FROM unnest($1::bytea[], $2::bytea[], $3::bigint[], $4::bigint[], $5::bigint[], $6::bigint[], $7::bytea[])
                     AS new (id, token, step, held_for, kept_for, bytes, record)
                 WHERE (SELECT true FROM {table} AS old WHERE old.id = new.id) IS NULL
                 ORDER BY id ON CONFLICT (id) DO NOTHING RETURNING {NOW}, token"
            ),
            // Subscripts in place of a join, which leave the planner no slow choice.
            complete_many: format!(
                "UPDATE {table} SET ({columns}) = (
                     SELECT token, ($3::bigint[])[n], {NOW}, {NOW} + ($4::bigint[])[n], {NOW} + ($5::bigint[])[n],
                         NULL::bigint, false, ($6::bigint[])[n], ($7::bytea[])[n]
                     FROM array_position($1::bytea[], id) AS n
                 ) WHERE id = ANY ($1::bytea[]) AND held_until > {NOW}
                     AND token = ($2::bytea[])[array_position($1::bytea[], id)]
                     AND step < ($3::bigint[])[array_position($1::bytea[], id)]
                 RETURNING {NOW}, token"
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
    pub(crate) fn swap<'a>(&self, values: &'a Values) -> (&str, Vec<Parameter<'a>>) {
        let mut parameters: Vec<Parameter<'a>> = vec![&values.id];
        if let Some(row) = &values.row {
            parameters.extend::<[Parameter<'a>; 9]>([
                &row.version.token,
                &row.version.step,
                &row.written_at,
                &row.held_for,
                &row.kept_for,
                &row.claimed_at,
                &row.unfinished,
                &row.bytes,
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
pub(crate) struct Values {
    pub(crate) id: Vec<u8>,
    pub(crate) row: Option<RowValues>,
    expected: Option<VersionValues>,
    by_owner: bool,
}

pub(crate) struct RowValues {
    pub(crate) version: VersionValues,
    written_at: Option<i64>,
    pub(crate) held_for: Option<i64>,
    pub(crate) kept_for: i64,
    claimed_at: Option<i64>,
    unfinished: bool,
    pub(crate) bytes: i64,
    pub(crate) body: Vec<u8>,
}

pub(crate) struct VersionValues {
    pub(crate) token: Vec<u8>,
    pub(crate) step: i64,
}

impl From<Version> for VersionValues {
    fn from(version: Version) -> Self {
        Self { token: version.token.0.into(), step: version.step.cast_signed() }
    }
}

impl Values {
    pub(crate) fn of(swap: &Swap) -> Self {
        let time = |at: Timestamp| at.as_micros().cast_signed();
        let span = |span: Span| span.as_micros().cast_signed();
        let row = Row::of(&swap.write).map(|row| RowValues {
            version: row.version.into(),
            written_at: row.written_at.map(time),
            held_for: row.held_for.map(span),
            kept_for: span(row.kept_for),
            claimed_at: row.claimed_at.map(time),
            bytes: row.bytes.cast_signed(),
            unfinished: row.unfinished,
            body: row.body,
        });
        let (expected, by_owner) = match swap.expect {
            Expect::Vacant => (None, false),
            Expect::Version(version) => (Some(version.into()), false),
            Expect::Held(version) => (Some(version.into()), true),
        };
        Self { id: swap.write.id().as_bytes().into(), row, expected, by_owner }
    }
}
