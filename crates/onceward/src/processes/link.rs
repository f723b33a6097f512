//! A guest's calls on their way to whichever process hosts the store.
//!
//! A swap is kept until a host has answered it, also after its caller has given up, and is sent
//! again in order to each new host. No lease ends a live process's claim, so the write that ends
//! one must never be dropped.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_channel::oneshot;
use futures_util::FutureExt;
use onceward_core::callback::contain;
use onceward_core::{
    Backend, Blob, BoxFuture, Caller, Error, ErrorKind, Expect, Record, Reply, Result, Submitted,
    Swap, Swapped, Uncertain, Write, ready,
};
use onceward_engine::Engine;
use parking_lot::Mutex;
use rustix::event::PollFlags;

use super::channel::{Inbox, Outbox, Wakeup, push_frame};
use super::socket::Connection;
use super::wire::{CallId, FromHost, MESSAGE_BYTES_MAX, PATIENCE, ToHost};
use crate::base::telemetry;

/// New work is refused while this much waits for the host, and a batch waits at a quarter of it.
const UNANSWERED_BYTES_MAX: usize = 64 << 20;
const CALLS_MAX: usize = 32 << 10;
const TICK: Duration = Duration::from_millis(100);
/// A longer gap between two looks at the clock means that this process itself was stopped.
const TICK_MAX: Duration = Duration::from_secs(2);

pub(super) struct Link {
    state: Mutex<State>,
    /// Set once this process hosts, at the moment when no swap is left to go before later ones.
    pub(super) hosted: Arc<OnceLock<Arc<Engine>>>,
    wakeup: Wakeup,
    has_room: Event,
    message_bytes_max: usize,
}

#[derive(Default)]
struct State {
    stream: Option<Arc<UnixStream>>,
    outbox: Outbox,
    /// Whether the thread has taken bytes from the outbox that it has not written yet.
    is_sending: bool,
    /// Whether the last answers came several at once. Writes then gather for the thread to send.
    is_busy: bool,
    swaps: VecDeque<Unanswered>,
    /// Their messages.
    kept: VecDeque<u8>,
    /// Endings that a host with a full disk has applied only in its memory, for the next host.
    unstored: Vec<(Unanswered, Vec<u8>)>,
    calls: HashMap<CallId, oneshot::Sender<Result<Option<Blob>>>>,
    last_call: CallId,
    /// It then takes only the writes that end claims, so that a close comes to its end.
    is_closing: bool,
    /// Why calls are refused for now, or for good if the store has stopped.
    refusal: Option<Error>,
}

struct Unanswered {
    bytes: usize,
    expect: Expect,
    is_removal: bool,
    /// Whether it ends a claim without a result, so that no other write follows if it fails.
    is_last: bool,
    was_sent_before: bool,
    /// `None` once its caller was told that the host does not answer.
    caller: Option<oneshot::Sender<Result<Swapped>>>,
}

impl Unanswered {
    fn answer(self, reply: Result<Swapped>) {
        let reply = match reply {
            Err(error) if self.was_sent_before => Err(error.uncertain()),
            // A removal leaves no version by which the API could tell its own first copy.
            Ok(Swapped::Refused(seen)) if self.was_sent_before && self.is_removal => {
                match (&seen.record, self.expect) {
                    (Some(record), Expect::Held(own)) if record.version.token != own.token => {
                        Ok(Swapped::Applied(seen.now))
                    }
                    (Some(_), _) => Ok(Swapped::Refused(seen)),
                    (None, _) => Ok(Swapped::Applied(seen.now)),
                }
            }
            reply => reply,
        };
        contain(|| drop(self.caller.map(|caller| caller.send(reply))));
    }
}

/// How long calls have waited without a word from a host.
pub(super) struct Silence {
    lasted: Duration,
    last_look: Instant,
}

impl Silence {
    pub(super) fn new() -> Self {
        Self { lasted: Duration::ZERO, last_look: Instant::now() }
    }
}

fn received<T: Send + 'static>(receiver: oneshot::Receiver<Result<T>>) -> Reply<T> {
    let failed = |_| Err(Error::new(ErrorKind::Io, "the store's thread failed").uncertain());
    Box::pin(receiver.map(move |answer| answer.unwrap_or_else(failed)))
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}

fn overloaded() -> Error {
    Error::new(ErrorKind::Unavailable, "too many calls are waiting for the store's host")
}

impl Link {
    pub(super) fn new(message_bytes_max: usize) -> io::Result<Self> {
        let (state, hosted, has_room) = Default::default();
        Ok(Self { state, hosted, wakeup: Wakeup::new()?, has_room, message_bytes_max })
    }

    /// Sends the swaps, or returns the engine if this process has become the host.
    pub(super) fn write(
        &self,
        swaps: &[Swap],
        submitted: &mut dyn FnMut(Submitted),
    ) -> Option<&Arc<Engine>> {
        let mut state = self.state.lock();
        if let Some(engine) = self.hosted.get() {
            return Some(engine);
        }
        let is_idle = state.swaps.is_empty() && !state.is_busy;
        swaps
            .iter()
            .for_each(|swap| submitted(Submitted::pending(self.add_swap(&mut state, swap))));
        let needs_thread = !(is_idle && state.send_now());
        drop(state);
        if needs_thread {
            self.wakeup.set();
        }
        None
    }

    fn add_swap(&self, state: &mut State, swap: &Swap) -> Reply<Swapped> {
        let record = swap.write.record();
        let is_ending =
            matches!(swap.expect, Expect::Held(_)) && !record.is_some_and(Record::is_open);
        let is_full = state.kept.len() > UNANSWERED_BYTES_MAX && !swap.has_waited_for_room;
        let (caller, reply) = match &state.refusal {
            Some(refusal) if !is_ending || refusal.store_stopped() => {
                return ready(Err(refusal.clone()));
            }
            Some(refusal) => (None, ready(Err(refusal.clone().uncertain()))),
            None if state.is_closing && !is_ending => return ready(Err(closed())),
            None if is_full && !is_ending => return ready(Err(overloaded())),
            None => {
                let (sender, receiver) = oneshot::channel();
                (Some(sender), received(receiver))
            }
        };
        let bytes = match self.push(state, &ToHost::Swap(Cow::Borrowed(swap))) {
            Ok(bytes) => bytes,
            Err(error) => return ready(Err(error)),
        };
        state.kept.extend(&state.outbox.bytes[state.outbox.bytes.len() - bytes..]);
        state.swaps.push_back(Unanswered {
            bytes,
            expect: swap.expect,
            is_removal: matches!(swap.write, Write::Remove(_)),
            is_last: is_ending && record.is_none_or(|record| record.result().is_none()),
            was_sent_before: false,
            caller,
        });
        reply
    }

    fn push(&self, state: &mut State, message: &ToHost<'_>) -> Result<usize> {
        let bytes = push_frame(&mut state.outbox.bytes, message);
        if bytes <= self.message_bytes_max {
            return Ok(bytes);
        }
        state.outbox.bytes.truncate(state.outbox.bytes.len() - bytes);
        let message =
            format!("the call takes {bytes} bytes; the limit is {}", self.message_bytes_max);
        Err(Error::new(ErrorKind::TooLarge, message))
    }

    /// Sends a call once. It resolves to `None` if the host changed before it had answered.
    pub(super) fn call<'a>(
        &self,
        message: impl FnOnce(CallId) -> ToHost<'a>,
    ) -> (CallId, Reply<Option<Blob>>) {
        let mut state = self.state.lock();
        state.last_call.0 += 1;
        let id = state.last_call;
        let is_full =
            state.calls.len() >= CALLS_MAX || state.outbox.bytes.len() > 2 * UNANSWERED_BYTES_MAX;
        let pushed = match &state.refusal {
            _ if self.hosted.get().is_some() => return (id, ready(Ok(None))),
            Some(refusal) => Err(refusal.clone()),
            None if state.is_closing => Err(closed()),
            None if is_full => Err(overloaded()),
            None => self.push(&mut state, &message(id)),
        };
        if let Err(error) = pushed {
            return (id, ready(Err(error)));
        }
        let (sender, receiver) = oneshot::channel();
        state.calls.insert(id, sender);
        if !state.send_now() {
            self.wakeup.set();
        }
        (id, received(receiver))
    }

    pub(super) fn room_for_batch(&self) -> Option<BoxFuture<()>> {
        let is_full = || {
            let state = self.state.lock();
            state.kept.len() > UNANSWERED_BYTES_MAX / 4 && state.refusal.is_none()
        };
        let listener = is_full().then(|| self.has_room.listen()).filter(|_| is_full())?;
        Some(Box::pin(listener))
    }

    pub(super) fn begin_close(&self) {
        self.state.lock().is_closing = true;
        self.wakeup.set();
    }

    /// Whether a close has nothing left to wait for.
    pub(super) fn is_settled(&self) -> bool {
        let state = self.state.lock();
        state.swaps.is_empty() && state.calls.is_empty() || state.refusal.is_some()
    }

    /// Sends and receives until the connection ends, or `is_done`.
    pub(super) fn exchange(
        &self,
        Connection { stream, mut inbox }: Connection,
        silence: &mut Silence,
        is_done: impl Fn() -> bool,
    ) {
        let (stream, mut sending) = (Arc::new(stream), Outbox::default());
        let mut run = || {
            stream.set_nonblocking(true)?;
            let mut state = self.state.lock();
            (state.stream, state.refusal) = (Some(stream.clone()), None);
            drop(state);
            *silence = Silence::new();
            while !is_done() {
                self.send_gathered(&stream, &mut sending);
                let mut events = PollFlags::IN;
                events.set(PollFlags::OUT, !sending.is_empty());
                if self.wakeup.wait(&stream, events, TICK)? && inbox.fill(&*stream)? {
                    self.take_answers(&mut inbox)?;
                    *silence = Silence::new();
                } else {
                    self.note_silence(silence, &"it may be frozen");
                }
            }
            Ok::<_, io::Error>(())
        };
        if let Err(error) = run()
            && error.kind() == io::ErrorKind::InvalidData
        {
            telemetry::connection_failed(&error);
        }
        let _ = stream.shutdown(std::net::Shutdown::Both);
        self.disconnect();
    }

    fn send_gathered(&self, stream: &UnixStream, sending: &mut Outbox) {
        loop {
            if sending.is_empty() {
                let state = &mut *self.state.lock();
                std::mem::swap(sending, &mut state.outbox);
                state.is_sending = !sending.is_empty();
                if sending.is_empty() {
                    return;
                }
            }
            sending.flush(stream);
            if !sending.is_empty() {
                return;
            }
        }
    }

    fn take_answers(&self, inbox: &mut Inbox) -> io::Result<()> {
        let (mut replies, mut answers) = (Vec::new(), Vec::new());
        while let Some((message, _)) = inbox.next(MESSAGE_BYTES_MAX)? {
            match message {
                FromHost::Swapped(reply) => replies.push(reply.map_err(Error::from)),
                FromHost::Answer(id, answer) => answers.push((id, answer.map_err(Error::from))),
                FromHost::Working { .. } => {}
            }
        }
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if replies.len() > state.swaps.len() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the host answered too much"));
        }
        let (swaps, mut bytes): (Vec<_>, _) = (state.swaps.drain(..replies.len()).collect(), 0);
        for (swap, reply) in swaps.iter().zip(&replies) {
            if swap.is_last && reply.as_ref().is_err_and(|it| it.kind() == ErrorKind::StorageFull) {
                let message = state.kept.range(bytes..bytes + swap.bytes).copied().collect();
                state.unstored.push((Unanswered { caller: None, ..*swap }, message));
            }
            bytes += swap.bytes;
        }
        state.kept.drain(..bytes);
        if state.kept.is_empty() {
            state.kept.shrink_to(1 << 20);
        }
        (state.refusal, state.is_busy) = (None, swaps.len() > 1);
        let callers: Vec<_> = answers.iter().map(|(id, _)| state.calls.remove(id)).collect();
        drop(guard);
        swaps.into_iter().zip(replies).for_each(|(swap, reply)| swap.answer(reply));
        for (caller, (_, answer)) in callers.into_iter().zip(answers) {
            contain(|| drop(caller.map(|caller| caller.send(answer))));
        }
        self.has_room.notify(usize::MAX);
        Ok(())
    }

    /// Prepares to send each swap again, and has the other calls ask again.
    fn disconnect(&self) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        for (swap, message) in state.unstored.drain(..).filter(|_| !state.is_closing) {
            state.swaps.push_back(swap);
            state.kept.extend(message);
        }
        state.swaps.iter_mut().for_each(|swap| swap.was_sent_before = true);
        (state.stream, state.is_sending) = (None, false);
        state.outbox.clear();
        state.outbox.bytes.extend(&state.kept);
        let calls = std::mem::take(&mut state.calls);
        drop(guard);
        calls.into_values().for_each(|caller| contain(|| drop(caller.send(Ok(None)))));
    }

    /// Counts the time since the last look, and refuses calls once they have waited too long.
    pub(super) fn note_silence(&self, silence: &mut Silence, cause: &dyn std::fmt::Display) {
        let passed = std::mem::replace(&mut silence.last_look, Instant::now()).elapsed();
        silence.lasted =
            if self.is_settled() { Duration::ZERO } else { silence.lasted + passed.min(TICK_MAX) };
        if silence.lasted >= PATIENCE {
            let message = format!("the store's host has not answered for {PATIENCE:?}: {cause}");
            telemetry::connection_failed(&message);
            self.refuse(Error::new(ErrorKind::Unavailable, message));
        }
    }

    /// Gives this error to all who wait, and to later calls. Says whether a swap has no answer.
    pub(super) fn refuse(&self, refusal: Error) -> bool {
        let mut state = self.state.lock();
        state.refusal = Some(refusal.clone());
        let swaps: Vec<_> = state.swaps.iter_mut().filter_map(|swap| swap.caller.take()).collect();
        let (calls, has_unanswered) = (std::mem::take(&mut state.calls), !state.swaps.is_empty());
        drop(state);
        swaps
            .into_iter()
            .for_each(|it| contain(|| drop(it.send(Err(refusal.clone().uncertain())))));
        calls.into_values().for_each(|it| contain(|| drop(it.send(Err(refusal.clone())))));
        self.has_room.notify(usize::MAX);
        has_unanswered
    }

    /// Gives the unanswered swaps to this process's own engine, ahead of all later calls. The
    /// returned future passes their answers on.
    pub(super) fn become_host(&self, engine: &Arc<Engine>) -> impl Future<Output = ()> + use<> {
        let (mut unanswered, mut submitted) = (Vec::new(), Vec::new());
        loop {
            let mut state = self.state.lock();
            if state.swaps.is_empty() {
                self.hosted.get_or_init(|| engine.clone());
                break;
            }
            unanswered.extend(state.swaps.drain(..));
            let (mut kept, mut inbox) = (std::mem::take(&mut state.kept), Inbox::default());
            // The engine may call a subscriber, which may drop a claim.
            drop(state);
            let mut swaps = Vec::new();
            while let Ok(ToHost::Swap(swap)) = inbox.receive(&mut kept, usize::MAX) {
                swaps.push(Swap { has_waited_for_room: true, ..swap.into_owned() });
            }
            engine.write(&mut swaps, Caller::Async, &mut |it| submitted.push(it));
        }
        self.disconnect();
        self.has_room.notify(usize::MAX);
        let engine = engine.clone();
        async move {
            for (swap, submitted) in unanswered.into_iter().zip(submitted) {
                swap.answer(submitted.reply(&*engine).await);
            }
        }
    }
}

impl State {
    /// Writes the outbox on the caller's thread, which never waits, and says whether all of it went.
    fn send_now(&mut self) -> bool {
        if let Some(stream) = self.stream.as_ref().filter(|_| !self.is_sending) {
            self.outbox.flush(stream);
        }
        self.outbox.is_empty()
    }
}
