//! Holds an answer back until the synchronous standbys have what it shows.
//!
//! PostgreSQL commits first, and then waits for its standbys. If that wait is cancelled, or the
//! server restarts, everybody sees a commit that a failover can still lose. So the rows of an answer
//! end with [`PRIMARY_IF_REPLICATED`], and if that is set, the store finds out whether the standbys
//! have all that this server had logged when it answered.

use std::sync::Arc;
use std::time::Duration;

use onceward_remote::{Fault, Timeout, Tried};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::driver::{Row, Statement};
use crate::limiter::Limiter;

/// When the server started, which tells it from the one that takes over from it.
const PRIMARY: &str = "(date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint";
/// The same, but null on a server without synchronous standbys.
pub(crate) const PRIMARY_IF_REPLICATED: &str = "
    CASE WHEN current_setting('synchronous_standby_names') <> ''
    THEN (date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint END";

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// A standby is seldom behind by more than a few round trips, and a timer takes longer than those.
const LOOKS_WITHOUT_PAUSE: u32 = 3;

/// One run of one server.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Primary(u64);

/// A position in the server's log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Lsn(u64);

/// How far the standbys are.
enum Progress {
    /// The server has stopped waiting for standbys.
    NotNeeded,
    /// Fewer are connected than a commit waits for, or they have yet to catch up.
    Missing,
    /// Enough are connected, but only a member of `pg_read_all_stats` is told more.
    Hidden,
    /// Enough of them have synced the log up to here.
    Reached(Lsn),
}

/// The standbys have all that `primary` showed before `began`.
struct Confirmation {
    primary: Primary,
    began: Instant,
}

pub(crate) struct Standbys {
    limiter: Arc<Limiter>,
    /// Half a try, so that a call fails with this cause and not for lack of an answer.
    patience: Duration,
    look: Arc<str>,
    commit: Arc<str>,
    /// Its lock lets one confirmation serve all the answers that came before it.
    last: Mutex<Option<Confirmation>>,
}

impl Standbys {
    pub(crate) fn new(limiter: Arc<Limiter>, tag: &str, timeout: Timeout) -> Self {
        // The setting is a list of names, of which one is needed, or else like `ANY 2 (a, b, c)`.
        // The function is what `pg_stat_replication` shows, without a copy of every session's state.
        let look = format!(
            "{tag} SELECT {PRIMARY}, (pg_current_wal_flush_lsn() - '0/0')::bigint,
                 needed = 0, hidden >= needed, (synced[needed] - '0/0')::bigint
             FROM (
                 SELECT CASE names WHEN '' THEN 0 ELSE coalesce(
                     substring(names FROM '^[[:alpha:][:space:]]*([0-9]+)[[:space:]]*[(]')::int, 1
                 ) END AS needed FROM current_setting('synchronous_standby_names') AS names
             ) AS setting, (
                 SELECT count(*) FILTER (WHERE state IS NULL) AS hidden,
                     array_agg(flush_lsn ORDER BY flush_lsn DESC NULLS LAST)
                         FILTER (WHERE sync_state IN ('sync', 'quorum')) AS synced
                 FROM pg_stat_get_wal_senders()
             ) AS senders"
        );
        // Only a commit that has logged something waits. A message needs no right to any table.
        let commit = format!(
            "{tag} SELECT {PRIMARY}, pg_logical_emit_message(true, 'onceward', ''::text) IS NULL"
        );
        let patience = timeout.for_one_try() / 2;
        Self { limiter, patience, look: look.into(), commit: commit.into(), last: Mutex::default() }
    }

    /// Returns once no failover to a synchronous standby can lose what the rows show.
    pub(crate) async fn confirm(&self, rows: &[Row]) -> Tried<()> {
        let Some(row) = rows.first() else { return Ok(()) };
        match row.optional_number(row.0.len().saturating_sub(1))? {
            // Boxed, so that it takes no room in the calls on a server without standbys.
            Some(primary) => Box::pin(self.confirm_on(Primary(primary))).await,
            None => Ok(()),
        }
    }

    async fn confirm_on(&self, primary: Primary) -> Tried<()> {
        let answered = Instant::now();
        let mut last = self.last.lock().await;
        if last.as_ref().is_none_or(|last| last.primary != primary || last.began <= answered) {
            let began = Instant::now();
            self.wait(primary, answered + self.patience).await?;
            *last = Some(Confirmation { primary, began });
        }
        Ok(())
    }

    async fn wait(&self, primary: Primary, deadline: Instant) -> Tried<()> {
        let (logged, mut progress) = self.look(primary).await?;
        let (mut looks, mut pause) = (1, FIRST_PAUSE);
        loop {
            match progress {
                Progress::NotNeeded => return Ok(()),
                Progress::Reached(synced) if synced >= logged => return Ok(()),
                // The standbys take the log in order, so one that has this commit has all before it.
                Progress::Hidden => return self.ask(primary, &self.commit).await.map(drop),
                Progress::Reached(_) | Progress::Missing => {}
            }
            if Instant::now() >= deadline {
                return Err(Fault::NotReached("a synchronous standby is missing or behind".into()));
            }
            if looks >= LOOKS_WITHOUT_PAUSE {
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            (progress, looks) = (self.look(primary).await?.1, looks + 1);
        }
    }

    /// Also returns how far the primary has synced its own log, which is past every visible commit.
    async fn look(&self, primary: Primary) -> Tried<(Lsn, Progress)> {
        let row = self.ask(primary, &self.look).await?;
        let progress = match row.optional_number(4)? {
            _ if row.bool(2)? => Progress::NotNeeded,
            _ if row.bool(3)? => Progress::Hidden,
            Some(synced) => Progress::Reached(Lsn(synced)),
            None => Progress::Missing,
        };
        Ok((Lsn(row.number(1)?), progress))
    }

    /// What another server says of its standbys proves nothing: it may lack the commit itself.
    async fn ask(&self, primary: Primary, sql: &Arc<str>) -> Tried<Row> {
        let row = self.limiter.query_one(Statement::new(sql, [])).await?;
        if Primary(row.number(0)?) != primary {
            return Err(Fault::NotReached("it has restarted or failed over".into()));
        }
        Ok(row)
    }
}
