//! The store's time, which decides when records expire and leases end.
//!
//! An open store counts elapsed time, so a step of the wall clock expires nothing. It saves the
//! wall clock's *lead* over its own time, and the next opening leaves that lead out. So a step
//! expires nothing then either. Callers see calendar times, which are the store's times plus an
//! offset that is fixed at each opening.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use onceward_core::{Clock, Page, Record, Seen, Span, State, Timestamp, Write};

use super::sync::Mutex;

/// A smaller change of the lead is not worth a write.
const STEP_MICROS_MIN: u64 = 1_000_000;

pub(crate) struct StoreClock {
    pub(crate) source: Arc<dyn Clock>,
    opened_at: Timestamp,
    elapsed_at_opening: Span,
    calendar_offset: Span,
    /// The saved lead never falls below this. A wall clock with less is behind, and will be corrected.
    lead_at_opening: Span,
    saved_lead_micros: AtomicU64,
    saving_turn: Mutex<()>,
}

impl StoreClock {
    pub(crate) fn new(source: Arc<dyn Clock>, not_before: Timestamp, saved_lead: Span) -> Self {
        let (elapsed_at_opening, wall) = (source.elapsed(), source.wall());
        let opened_at = earlier_by(wall, saved_lead).max(not_before);
        Self {
            source,
            opened_at,
            elapsed_at_opening,
            calendar_offset: wall.since(opened_at),
            lead_at_opening: saved_lead,
            saved_lead_micros: saved_lead.as_micros().into(),
            saving_turn: Mutex::new(()),
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Timestamp {
        let elapsed = self.source.elapsed().as_micros();
        self.opened_at
            + Span::from_micros(elapsed.saturating_sub(self.elapsed_at_opening.as_micros()))
    }

    /// Has `save` write the lead, if the wall clock has stepped. `now` is a recent reading.
    #[inline]
    pub(crate) fn save_step<E>(
        &self,
        now: Timestamp,
        save: impl FnOnce(Span) -> Result<(), E>,
    ) -> Result<(), E> {
        let lead = |wall: Timestamp, now| wall.since(now).max(self.lead_at_opening).as_micros();
        let saved = self.saved_lead_micros.load(Ordering::Acquire);
        if lead(self.source.rough_wall(), now).abs_diff(saved) < STEP_MICROS_MIN {
            return Ok(());
        }
        self.save_lead(lead, save)
    }

    #[cold]
    fn save_lead<E>(
        &self,
        lead: impl Fn(Timestamp, Timestamp) -> u64,
        save: impl FnOnce(Span) -> Result<(), E>,
    ) -> Result<(), E> {
        let (_turn, saved) =
            (self.saving_turn.lock(), self.saved_lead_micros.load(Ordering::Acquire));
        // A thread that was held up between two readings must not take the delay for a step.
        let (before, wall, after) = (self.now(), self.source.wall(), self.now());
        let (least, most) = (lead(wall, after), lead(wall, before));
        if saved.clamp(least, most).abs_diff(saved) >= STEP_MICROS_MIN {
            save(Span::from_micros(most))?;
            self.saved_lead_micros.store(most, Ordering::Release);
        }
        Ok(())
    }

    pub(crate) fn calendar_offset(&self) -> Span {
        self.calendar_offset
    }

    pub(crate) fn calendar_time(&self, time: Timestamp) -> Timestamp {
        time + self.calendar_offset
    }

    /// How far the wall clock has stepped ahead since the opening.
    pub(crate) fn lag(&self) -> Span {
        self.source.wall().since(self.calendar_time(self.now()))
    }

    /// A listing as its caller must see it. It takes in a step ahead at once, because another store
    /// may import it, and would drop records whose times are behind.
    pub(crate) fn listed(&self, mut page: Page) -> Page {
        let lag = self.lag().as_micros();
        let step = Span::from_micros(if lag < STEP_MICROS_MIN { 0 } else { lag });
        let moved = |time| self.calendar_time(time) + step;
        page.records.iter_mut().for_each(|record| move_times(record, moved));
        Page { now: moved(page.now), ..page }
    }

    /// A key as its caller must see it.
    pub(crate) fn seen(&self, mut record: Option<Arc<Record>>, now: Timestamp) -> Seen {
        if let Some(record) = record.as_mut().filter(|_| self.calendar_offset != Span::default()) {
            move_times(Arc::make_mut(record), |time| self.calendar_time(time));
        }
        Seen { record, now: self.calendar_time(now) }
    }

    /// Puts a caller's write into the store's time.
    #[inline]
    pub(crate) fn move_from_calendar(&self, write: &mut Write) {
        if self.calendar_offset != Span::default()
            && let Write::Put(record) | Write::Restore(record) = write
        {
            move_times(record, |time| earlier_by(time, self.calendar_offset));
        }
    }
}

fn earlier_by(time: Timestamp, span: Span) -> Timestamp {
    Timestamp::from_micros(time.as_micros().saturating_sub(span.as_micros()))
}

fn move_times(record: &mut Record, moved: impl Fn(Timestamp) -> Timestamp) {
    record.written_at = moved(record.written_at);
    record.created_at = record.created_at.map(&moved);
    if let State::Open { claimed_at, .. } = &mut record.state {
        *claimed_at = claimed_at.map(moved);
    }
}
