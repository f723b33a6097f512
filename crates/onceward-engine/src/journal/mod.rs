//! A small ring of pre-written sectors, which takes writes in groups and recycles after checkpoints.

mod commit;
mod file;
mod group;
mod replay;

pub(crate) use commit::{Backlog, Journal, STOPPING, Ticket};
pub(crate) use file::{JournalFile, Ring};
pub(crate) use group::Position;
pub(crate) use replay::{Image, entries};
