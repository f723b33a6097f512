//! Steps of the wall clock, which the model ignores: keys must last their TTL in true time.
//!
//! A step ahead is what NTP does to a machine that started behind. It outlasts a restart if the
//! store has saved it, and otherwise it was a mistake that the restart undoes.

use std::time::Duration;

use onceward::internal::{self, Snapshot};
use onceward::{Record, Store};
use onceward_core::{Span, Timestamp};

use super::Sim;
use crate::model::View;

const HOUR_MICROS: u64 = 3_600_000_000;

/// How many hours the wall clock is ahead of the true time, as far as the store knows.
pub(super) struct Leads {
    at_opening: i64,
    /// Those that the next opening may find. The last is the newest.
    possible: Vec<i64>,
}

impl Leads {
    pub(super) fn opened_with(lead: i64) -> Self {
        Self { at_opening: lead, possible: vec![lead] }
    }

    /// The store has looked at the wall clock, and synced all that it wrote.
    pub(super) fn note_saved(&mut self) {
        self.possible.drain(..self.possible.len() - 1);
    }

    /// What the record amounts to in true time.
    pub(super) fn view(&self, record: Record) -> View {
        let Snapshot(mut record, read_at, sealed) = record.into();
        let lead = self.at_opening as u64 * HOUR_MICROS;
        let true_time = |time: Timestamp| Timestamp::from_micros(time.as_micros() - lead);
        record.written_at = true_time(record.written_at);
        View::of(&Snapshot(record, true_time(read_at), sealed).into())
    }
}

impl Sim {
    pub(super) fn step_wall_clock(&mut self) {
        let Leads { at_opening, possible } = &mut self.leads;
        let lead = *at_opening + self.dice.pick(&[-48, 48, 0]);
        self.clock.set_wall_error_hours(lead);
        possible.push(lead.max(*at_opening));
    }

    /// Sets the wall clock to the lead that the store on the disk has saved.
    pub(super) fn boot_wall_clock(&mut self) {
        let (first, possible) = (self.leads.possible[0], &self.leads.possible);
        let is_known = possible.iter().all(|&lead| lead == first);
        self.leads.at_opening = if is_known { first } else { self.saved_lead() };
        self.clock.set_wall_error_hours(self.leads.at_opening);
    }

    /// The store has opened, and so has committed the lead that it found.
    pub(super) fn settle_wall_clock(&mut self) {
        self.leads = Leads::opened_with(self.leads.at_opening);
    }

    /// Asks a copy of the disk, because a crash may or may not have lost the newest.
    fn saved_lead(&self) -> i64 {
        let (copy, possible) = (self.disk.fork(), &self.leads.possible);
        copy.set_free_bytes(None);
        self.clock.set_wall_error_hours(*possible.iter().max().expect("never empty"));
        let store = internal::open_in(&Store::builder(), &copy, |config| self.configure(config));
        let store = store.expect("a copy has no faults");
        let saved = internal::engine(&store).expect("embedded").calendar_offset();
        let is_saved = |lead: &i64| Span::from_micros(*lead as u64 * HOUR_MICROS) == saved;
        possible.iter().copied().find(is_saved).unwrap_or_else(|| {
            panic!("the saved lead is {:?}; allowed hours: {possible:?}", Duration::from(saved))
        })
    }
}
