//! A small ring of pre-written sectors, which takes writes in groups and recycles after checkpoints.

mod commit;
mod entry;
mod file;
mod group;
mod queue;
mod replay;

pub(crate) use commit::{Journal, STOPPING};
pub(crate) use entry::{Entry, NewEntry, RowWrite, Subject, SubjectKind};
pub(crate) use file::{JournalFile, Ring};
pub(crate) use group::Position;
pub(crate) use queue::Backlog;
pub(crate) use replay::{Image, entries};
