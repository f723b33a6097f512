//! Admitting guests, and ending the claims of those that have died.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use event_listener::Event;
use onceward_core::{Backend, Error, ErrorKind, ProcessId, Result};
use onceward_engine::{Engine, processes};
use parking_lot::Mutex;

use super::channel::{Inbox, send};
use super::presence::remove_if_dead;
use super::session::Session;
use super::wire::{Admission, GuestSettings, Welcome};

pub(crate) struct Host {
    pub(super) engine: Arc<Engine>,
    process: ProcessId,
    directory: PathBuf,
    connected: Mutex<BTreeSet<ProcessId>>,
    /// Those that may have claims, and have no connection. That proves nothing, so their locks decide.
    absent: Mutex<BTreeSet<ProcessId>>,
    pub(super) guest_left: Event,
}

/// A guest's place among the connected ones.
struct Seat<'a>(&'a Host, ProcessId);

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.note_absent(self.1);
        self.0.connected.lock().remove(&self.1);
    }
}

impl Host {
    pub(super) fn new(engine: Arc<Engine>, process: ProcessId, directory: PathBuf) -> Self {
        let mut absent = engine.guests_at_opening().clone();
        // The files of processes that died while the store had no host.
        let files = std::fs::read_dir(&directory).into_iter().flatten().flatten();
        absent.extend(files.filter_map(|it| processes::from_file_name(it.file_name().to_str()?)));
        absent.remove(&process);
        let (connected, guest_left) = Default::default();
        Self { engine, process, directory, connected, absent: absent.into(), guest_left }
    }

    pub(super) fn welcome(&self) -> Welcome {
        let (identity, encrypts) = (self.engine.identity(), self.engine.encrypts());
        Welcome {
            host: self.process,
            identity,
            durability: self.engine.config().durability,
            encrypts,
        }
    }

    /// Serves a guest for as long as it is connected.
    pub(super) fn serve(
        &self,
        stream: &UnixStream,
        inbox: Inbox,
        process: ProcessId,
        settings: GuestSettings,
    ) -> io::Result<()> {
        let _seat = match self.admit(process, settings) {
            Ok(seat) => seat,
            // The guest then looks for the next host.
            Err(error) if error.store_stopped() => return Ok(()),
            Err(error) => return send(stream, &Admission::Err(error.into())),
        };
        send(stream, &Admission::Ok(Some(self.welcome())))?;
        let mut session = Session::new(self.engine.clone(), process, settings)?;
        let ended = session.run(stream, inbox);
        // A claim that reached the engine after the check of its owner's lock would never be ended.
        session.finish_swaps();
        self.note_absent(process);
        session.finish_turns();
        ended
    }

    fn admit(&self, process: ProcessId, settings: GuestSettings) -> Result<Seat<'_>> {
        let refused = |why: String| {
            let message = format!("the process that holds the store at {:?} {why}", self.directory);
            Err(Error::new(ErrorKind::Locked, message))
        };
        self.engine.check()?;
        let (own, asked) = (self.engine.config().durability, settings.durability);
        if !own.covers(asked) {
            return refused(format!("has the durability {own:?}, and this one asks for {asked:?}"));
        }
        let limit = self.engine.write_bytes_max();
        if settings.write_bytes_max > limit || settings.transaction_bytes_max as u64 > limit {
            return refused(format!(
                "takes writes of {limit} bytes, which is less than max_result_bytes and \
                 max_transaction_bytes together"
            ));
        }
        // What it sends again must not overtake what it sent before.
        if !self.connected.lock().insert(process) {
            return refused("is still at work on this process's last connection".into());
        }
        let seat = Seat(self, process);
        self.absent.lock().remove(&process);
        self.engine.mark_encryption(settings.encryption_mark).and(Ok(seat))
    }

    fn note_absent(&self, process: ProcessId) {
        self.absent.lock().insert(process);
        self.guest_left.notify(usize::MAX);
    }

    pub(super) fn end_claims_of_the_dead(&self) {
        let absent = std::mem::take(&mut *self.absent.lock());
        for process in absent {
            if remove_if_dead(&self.directory, process) {
                self.engine.end_claims_of(process);
            } else {
                self.absent.lock().insert(process);
            }
        }
    }
}
