//! The statements. They store and compare; the rules are in onceward-core.

use std::sync::Arc;

use onceward_core::{Expect, Scan, Span, Swap, Timestamp, Version};
use onceward_remote::Row;

use crate::driver::{Statement, Value};
use crate::fitness::{SYNCS, Unsynced};
use crate::schema::Located;
use crate::session::durable_commit;
use crate::standbys::PRIMARY_IF_REPLICATED;

/// The server's clock. A double holds microseconds exactly until the year 2255.
const NOW: &str = "(date_part('epoch', statement_timestamp()) * 1e6)::bigint";
pub(crate) const TALLY_ROWS: usize = 5000;

/// A write returns the server's time if it wrote. No write waits for a row that a caller's
/// transaction may have locked, because that would hold a connection for as long as the caller.
///
/// Rows that show or acknowledge a record end with [`PRIMARY_IF_REPLICATED`].
pub(crate) struct Statements {
    pub(crate) load: Arc<str>,
    /// Leaves out large records, which are read one by one.
    pub(crate) load_many: Arc<str>,
    insert: Arc<str>,
    /// Takes the parameters of `insert`, and leaves a key in doubt to `sweep_doubt`.
    pub(crate) replace_expired: Arc<str>,
    complete: Arc<str>,
    /// The same for a caller's transaction, whose settings are not the store's. It returns whether
    /// it wrote under a savepoint, and whether the server has synchronous standbys.
    pub(crate) complete_durably: Arc<str>,
    update_unlocked: ByCondition,
    delete_unlocked: ByCondition,
    /// These three take the arrays of [`of_batch`], and also return each token.
    pub(crate) claim_many: Arc<str>,
    pub(crate) complete_many: Arc<str>,
    pub(crate) update_unlocked_many: Arc<str>,
    pub(crate) scan: Arc<str>,
    pub(crate) tally: Arc<str>,
    /// These two return a row for each that they delete, with its id if it was in doubt.
    pub(crate) sweep: Arc<str>,
    pub(crate) sweep_doubt: Arc<str>,
    pub(crate) try_writing: Arc<str>,
}

/// A statement for each condition on an existing row.
struct ByCondition {
    version: Arc<str>,
    held: Arc<str>,
}

impl Statements {
    pub(crate) fn new(table: &Located, tag: &str, unsynced: Unsynced) -> Self {
        macro_rules! sql {
            ($text:literal) => {
                Arc::from(format!("{tag} {}", format!($text)))
            };
        }
        let (table, primary) = (&table.records, PRIMARY_IF_REPLICATED);
        let admits_claims = unsynced.admits_claims();
        let (page_rows, page_bytes) = (Scan::PAGE_RECORDS, Scan::PAGE_BYTES);
        let live =
            format!("SELECT written_at, record FROM {table} WHERE id = $1 AND expires_at > {NOW}");
        let columns = "token, step, written_at, held_until, expires_at, claimed_at, unfinished, bytes, record";
        let values = format!(
            "$2, $3, coalesce($4, {NOW}), {NOW} + $5, coalesce($4, {NOW}) + $6, $7, $8, $9, $10"
        );
        let update = format!("UPDATE {table} SET ({columns}) = ({values})");
        let is_version = |token, step| {
            format!("id = $1 AND token = {token} AND step = {step} AND expires_at > {NOW}")
        };
        let is_held = |token, step| {
            format!("id = $1 AND token = {token} AND step < {step} AND held_until > {NOW}")
        };
        let unlocked = |condition: &str| {
            format!(
                "id = ANY (ARRAY (SELECT id FROM {table} WHERE {condition} FOR UPDATE SKIP LOCKED))"
            )
        };
        let unless_locked = |write: &str, version: String, held: String| {
            let [version, held] = [version, held]
                .map(|condition| unlocked(&condition))
                .map(|condition| sql!("{write} WHERE {condition} RETURNING {NOW}, {primary}"));
            ByCondition { version, held }
        };
        let (owner_holds_it, durably) = (is_held("$11", "$12"), durable_commit(true));
        // Subscripts in place of a join, which leave the planner no slow choice.
        let update_many = format!(
            "UPDATE {table} SET ({columns}) = (
                 SELECT token, $3[n], {NOW}, {NOW} + $4[n], {NOW} + $5[n], $6[n], $7[n], $8[n], $9[n]
                 FROM array_position($2, token) AS n
             )"
        );
        let owners_hold_them = format!(
            "id = ANY ($1) AND held_until > {NOW} AND step < $3[array_position($2, token)]"
        );
        let unlocked_rows = unlocked(&owners_hold_them);
        // `$1` and `$2` bound the ids, so that a tenant's pages read only its part of the index.
        let next_rows = format!("FROM {table} WHERE id > $1 AND id < $2 ORDER BY id");
        Self {
            load: sql!(
                "SELECT {NOW}, written_at, record, {SYNCS}, {primary}
                 FROM (SELECT) one LEFT JOIN ({live}) live ON true"
            ),
            load_many: sql!(
                "SELECT {NOW}, written_at, record, id, {primary} FROM {table}
                 WHERE id = ANY ($1) AND expires_at > {NOW} AND bytes <= 65536"
            ),
            // The look-up keeps it from waiting for a locked row. Returning the row in the way from
            // the same statement would slow every fresh claim.
            insert: sql!(
                "INSERT INTO {table} (id, {columns}) SELECT $1, {values}
                 WHERE {admits_claims} AND NOT EXISTS (SELECT FROM {table} WHERE id = $1)
                 ON CONFLICT (id) DO NOTHING RETURNING {NOW}, {primary}"
            ),
            replace_expired: sql!(
                "INSERT INTO {table} AS old (id, {columns}) VALUES ($1, {values})
                 ON CONFLICT (id) DO UPDATE SET ({columns}) = ({values})
                 WHERE old.expires_at <= {NOW} AND NOT old.unfinished RETURNING {NOW}, {primary}"
            ),
            complete: sql!("{update} WHERE {owner_holds_it} RETURNING {NOW}, {primary}"),
            complete_durably: format!(
                "{update} WHERE {owner_holds_it} RETURNING
                     xmin::text::bigint <> txid_current() % 4294967296,
                     {primary} IS NOT NULL, {durably}"
            )
            .into(),
            // With a lease in `$5`, a write on a version is a takeover, and so a new claim.
            update_unlocked: unless_locked(
                &update,
                format!("{} AND ($5 IS NULL OR {admits_claims})", is_version("$11", "$12")),
                is_held("$11", "$12"),
            ),
            delete_unlocked: unless_locked(
                &format!("DELETE FROM {table}"),
                is_version("$2", "$3"),
                is_held("$2", "$3"),
            ),
            // The order keeps two batches from a deadlock.
            claim_many: sql!(
                "INSERT INTO {table} (id, {columns})
                 SELECT id, token, step, {NOW}, {NOW} + held_for, {NOW} + kept_for, claimed_at, unfinished, bytes, record
                 FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9)
                     AS new (id, token, step, held_for, kept_for, claimed_at, unfinished, bytes, record)
                 WHERE {admits_claims} AND (SELECT true FROM {table} AS old WHERE old.id = new.id) IS NULL
                 ORDER BY id ON CONFLICT (id) DO NOTHING RETURNING {NOW}, token, {primary}"
            ),
            complete_many: sql!("{update_many} WHERE {owners_hold_them} RETURNING {NOW}, token, {primary}"),
            update_unlocked_many: sql!("{update_many} WHERE {unlocked_rows} RETURNING {NOW}, token, {primary}"),
            scan: sql!(
                "SELECT {NOW}, written_at, CASE WHEN wanted THEN record END, id, read,
                     txid_snapshot_xmax(txid_current_snapshot()), writer::text::bigint, {primary} FROM (
                     SELECT *, count(*) OVER () AS read,
                         sum(bytes * wanted::int) OVER (ORDER BY id) - bytes * wanted::int AS before
                     FROM (
                         SELECT id, written_at, record, bytes, xmin AS writer,
                             expires_at > {NOW} AND (unfinished OR NOT $3) AS wanted
                         {next_rows} LIMIT {page_rows}
                     ) page
                 ) weighed WHERE before < {page_bytes} ORDER BY id"
            ),
            tally: sql!(
                "SELECT {NOW}, id, CASE WHEN expires_at > {NOW} THEN bytes END,
                     CASE WHEN held_until > {NOW} THEN coalesce(claimed_at, written_at) END,
                     unfinished::int::bigint
                 {next_rows} LIMIT {TALLY_ROWS}"
            ),
            sweep: sql!(
                "DELETE FROM {table} WHERE id = ANY (ARRAY (
                     SELECT id FROM {table} WHERE expires_at <= {NOW}
                     ORDER BY expires_at LIMIT {page_rows} FOR UPDATE SKIP LOCKED
                 )) RETURNING CASE WHEN unfinished THEN id END"
            ),
            sweep_doubt: sql!(
                "DELETE FROM {table} WHERE id = $1 AND expires_at <= {NOW} AND unfinished RETURNING id"
            ),
            // No record has an empty id, and nobody else ever sees this row.
            try_writing: sql!(
                "DO $onceward$ BEGIN
                     INSERT INTO {table} (id, {columns}) VALUES ('', '', 0, 0, NULL, 0, NULL, false, 0, '');
                     DELETE FROM {table} WHERE id = '';
                 END $onceward$"
            ),
        }
    }

    pub(crate) fn swap(&self, swap: &Swap) -> Statement {
        let record = swap.write.record();
        let existing = if record.is_some() { &self.update_unlocked } else { &self.delete_unlocked };
        let sql = match swap.expect {
            Expect::Vacant => &self.insert,
            Expect::Version(_) => &existing.version,
            Expect::Held(_) if record.is_some_and(|it| it.result().is_some()) => &self.complete,
            Expect::Held(_) => &existing.held,
        };
        of_swap(sql, swap)
    }
}

fn time(at: Option<Timestamp>) -> Option<i64> {
    at.map(|at| at.as_micros().cast_signed())
}

fn span(span: Option<Span>) -> Option<i64> {
    span.map(|span| span.as_micros().cast_signed())
}

fn version(version: Version) -> [Value; 2] {
    [Value::Bytes(version.token.0.into()), Value::Int(Some(version.step.cast_signed()))]
}

/// The parameters are the id, the row if there is one, and the expected version if there is one.
pub(crate) fn of_swap(sql: &Arc<str>, swap: &Swap) -> Statement {
    let mut parameters = Vec::with_capacity(12);
    parameters.push(Value::Bytes(swap.write.id().as_bytes().into()));
    if let Some(row) = Row::of(&swap.write) {
        parameters.extend(version(row.version));
        parameters.extend([
            Value::Int(time(row.written_at)),
            Value::Int(span(row.held_for)),
            Value::Int(span(Some(row.kept_for))),
            Value::Int(time(row.claimed_at)),
            Value::Bool(row.unfinished),
            Value::Int(Some(row.bytes.cast_signed())),
            Value::Bytes(row.body),
        ]);
    }
    if let Expect::Version(expected) | Expect::Held(expected) = swap.expect {
        parameters.extend(version(expected));
    }
    Statement::new(sql, parameters)
}

/// The parameters are an array for each column, for swaps that each store a record.
pub(crate) fn of_batch(sql: &Arc<str>, swaps: &[&Swap]) -> Statement {
    let rows: Vec<_> = swaps.iter().filter_map(|swap| Row::of(&swap.write)).collect();
    let numbers = |of: fn(&Row) -> Option<i64>| Value::IntArray(rows.iter().map(of).collect());
    let parameters = [
        Value::BytesArray(swaps.iter().map(|swap| swap.write.id().as_bytes().into()).collect()),
        Value::BytesArray(rows.iter().map(|row| row.version.token.0.into()).collect()),
        numbers(|row| Some(row.version.step.cast_signed())),
        numbers(|row| span(row.held_for)),
        numbers(|row| span(Some(row.kept_for))),
        numbers(|row| time(row.claimed_at)),
        Value::BoolArray(rows.iter().map(|row| row.unfinished).collect()),
        numbers(|row| Some(row.bytes.cast_signed())),
        Value::BytesArray(rows.into_iter().map(|row| row.body).collect()),
    ];
    Statement::new(sql, parameters)
}
