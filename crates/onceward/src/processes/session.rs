//! Serving one guest, on one thread.
//!
//! It stops reading while it holds much for the guest, so a guest that is frozen or too fast only
//! holds up itself.

use std::collections::VecDeque;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use onceward_core::{
    Backend, Blob, BoxFuture, Caller, Ending, Error, ErrorKind, ProcessId, Quota, Record, Reply,
    Result, Seen, Submitted, Swap, Swapped,
};
use onceward_engine::{Engine, TransactionLimits};
use rustix::event::PollFlags;

use super::calls::{answer, transaction_limits};
use super::channel::{Inbox, Outbox, Wakeup, push_frame};
use super::turns::Turns;
use super::wire::{
    Call, CallId, Failure, FromHost, GuestSettings, MESSAGE_BYTES_MAX, TableAction, ToHost,
    is_sound,
};
use crate::base::executor::block_on;

/// What it holds of unanswered calls before it stops reading, and of answers before it stops taking any.
const HELD_BYTES_MAX: usize = 16 << 20;
/// About what a call takes in memory, beyond its message.
const CALL_BYTES: usize = 256;
/// What a swap counts as while a worker has it, since its answer may hold a result of any size.
const UNDECIDED_BYTES: usize = 256 << 10;
/// So many swaps go to the engine at once. Each may fetch a result before the bound is checked again.
const SWAPS_AT_ONCE: usize = 64;
/// So many calls whose answers may be large run at once.
const READS_AT_ONCE: usize = 16;
/// While it owes an answer, it says this often that it is alive.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// Each gives its call's id, the bytes that it counts as, and its answer.
type Running = FuturesUnordered<BoxFuture<(CallId, usize, Result<Option<Blob>>)>>;

pub(super) struct Session {
    engine: Arc<Engine>,
    process: ProcessId,
    cap: Option<Arc<Quota>>,
    limits: TransactionLimits,
    message_bytes_max: usize,
    wakeup: Arc<Wakeup>,
    outbox: Outbox,
    held_bytes: usize,
    /// Read and not yet given to the engine.
    new_swaps: Vec<Swap>,
    /// In the order of their arrival, each with the bytes that it counts as. If a later write to a
    /// key were answered first, the guest might send the earlier one again without it.
    swaps: VecDeque<(Submitted, usize)>,
    waiting_reads: VecDeque<(CallId, usize, Call)>,
    reads: Running,
    watches: Running,
    steps: Running,
    turns: Turns,
}

fn running(
    id: CallId,
    bytes: usize,
    reply: Reply<impl Into<Option<Blob>> + 'static>,
) -> BoxFuture<(CallId, usize, Result<Option<Blob>>)> {
    Box::pin(async move { (id, bytes, reply.await.map(Into::into)) })
}

/// A store that has stopped ends the connection, so that the guest asks the next host.
fn unless_stopped<T>(answer: Result<T>) -> io::Result<Result<T, Failure>> {
    match answer {
        Err(error) if error.store_stopped() => Err(io::Error::other(error)),
        answer => Ok(answer.map_err(Failure::from)),
    }
}

fn nonsense(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("a guest has sent {what}"))
}

impl Session {
    pub(super) fn new(
        engine: Arc<Engine>,
        process: ProcessId,
        settings: GuestSettings,
    ) -> io::Result<Self> {
        let limits = transaction_limits(settings.transaction_bytes_max);
        Ok(Self {
            process,
            cap: (!settings.cap.is_unlimited())
                .then(|| settings.cap.or(engine.config().cap).into()),
            limits,
            message_bytes_max: settings.message_bytes_max(),
            wakeup: Wakeup::new()?.into(),
            outbox: Outbox::default(),
            held_bytes: 0,
            new_swaps: Vec::new(),
            swaps: VecDeque::new(),
            waiting_reads: VecDeque::new(),
            reads: Running::new(),
            watches: Running::new(),
            steps: Running::new(),
            turns: Turns::new(engine.clone(), limits),
            engine,
        })
    }

    /// Returns when the connection is over.
    pub(super) fn run(&mut self, stream: &UnixStream, mut inbox: Inbox) -> io::Result<()> {
        stream.set_nonblocking(true)?;
        let (waker, mut last_heartbeat) = (Waker::from(self.wakeup.clone()), Instant::now());
        loop {
            let is_drained = self.take_calls(&mut inbox)?;
            self.collect_answers(&mut Context::from_waker(&waker))?;
            if last_heartbeat.elapsed() >= HEARTBEAT_INTERVAL {
                last_heartbeat = Instant::now();
                if self.held_bytes > 0 && self.outbox.is_empty() {
                    push_frame(&mut self.outbox.bytes, &FromHost::Working { done: 0, total: 0 });
                }
            }
            let was_full = !self.may_answer();
            self.outbox.flush(stream);
            if was_full && self.may_answer() || !is_drained && self.may_read() {
                continue;
            }
            let mut events = PollFlags::empty();
            events.set(PollFlags::IN, self.may_read());
            events.set(PollFlags::OUT, !self.outbox.is_empty());
            if self.wakeup.wait(stream, events, HEARTBEAT_INTERVAL)? && self.may_read() {
                inbox.fill(stream)?;
            }
        }
    }

    fn may_read(&self) -> bool {
        self.held_bytes < HELD_BYTES_MAX
    }

    fn may_answer(&self) -> bool {
        self.outbox.bytes.len() < HELD_BYTES_MAX
    }

    /// Says whether it has taken all that have arrived whole.
    fn take_calls(&mut self, inbox: &mut Inbox) -> io::Result<bool> {
        while self.may_read() {
            let Some((message, bytes)) = inbox.next(self.message_bytes_max)? else {
                // A lone caller's write is synced on this thread, which spares it two wake-ups.
                let is_alone = self.new_swaps.len() == 1 && self.held_bytes == 0;
                self.submit_swaps(if is_alone { Caller::Blocking } else { Caller::Async });
                return Ok(true);
            };
            self.take_call(message, bytes + CALL_BYTES)?;
        }
        self.submit_swaps(Caller::Async);
        Ok(false)
    }

    fn take_call(&mut self, message: ToHost<'_>, bytes: usize) -> io::Result<()> {
        if !matches!(message, ToHost::Swap(_)) || self.new_swaps.len() == SWAPS_AT_ONCE {
            self.submit_swaps(Caller::Async);
        }
        match message {
            ToHost::Swap(swap) => {
                let mut swap = swap.into_owned();
                return self.check(&mut swap).map(|()| self.new_swaps.push(swap));
            }
            ToHost::Call(id, call) => match call.into_owned() {
                watch @ Call::Changed(_) => {
                    self.watches.push(running(id, bytes, answer(&self.engine, watch, self.limits)));
                }
                read => self.waiting_reads.push_back((id, bytes, read)),
            },
            ToHost::Begin(id, tenant) => {
                self.steps.push(running(id, bytes, self.turns.begin(id, tenant)))
            }
            ToHost::Step(id, mut step) => {
                if let TableAction::End(Ending::CommitWith(swap)) = &mut step.then {
                    self.check(swap)?;
                    if swap.write.record().is_some_and(Record::is_open) {
                        return Err(nonsense("a commit that leaves a claim open"));
                    }
                }
                self.steps.push(running(id, bytes, self.turns.step(step)));
            }
            ToHost::Tool(_) => return Err(nonsense("a request of the tool")),
        }
        self.held_bytes += bytes;
        Ok(())
    }

    fn check(&self, swap: &mut Swap) -> io::Result<()> {
        swap.cap = self.cap.clone();
        is_sound(swap, self.process)
            .then_some(())
            .ok_or_else(|| nonsense("a write that is not valid"))
    }

    fn submit_swaps(&mut self, caller: Caller) {
        if self.new_swaps.is_empty() {
            return;
        }
        let first = self.swaps.len();
        self.engine
            .write(&mut self.new_swaps, caller, &mut |it| self.swaps.push_back((it, CALL_BYTES)));
        let size = |record: &Record| record.usage().bytes as usize;
        for ((submitted, bytes), swap) in
            self.swaps.range_mut(first..).zip(self.new_swaps.drain(..))
        {
            *bytes += match submitted.peek() {
                Some(Swapped::Refused(Seen { record: Some(record), .. })) => size(record),
                Some(_) => 0,
                None => UNDECIDED_BYTES + swap.write.record().map_or(0, size),
            };
            self.held_bytes += *bytes;
        }
    }

    fn collect_answers(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while self.may_answer()
            && let Some((submitted, bytes)) = self.swaps.front_mut()
            && let Poll::Ready(swapped) = submitted.poll(&*self.engine, context)
        {
            self.held_bytes -= *bytes;
            self.swaps.pop_front();
            push_frame(&mut self.outbox.bytes, &FromHost::Swapped(unless_stopped(swapped)?));
        }
        while self.may_answer() {
            while self.reads.len() < READS_AT_ONCE
                && let Some((id, bytes, read)) = self.waiting_reads.pop_front()
            {
                self.reads.push(running(id, bytes, answer(&self.engine, read, self.limits)));
            }
            let finished = [&mut self.steps, &mut self.reads, &mut self.watches]
                .into_iter()
                .find_map(|calls| {
                    if let Poll::Ready(it) = calls.poll_next_unpin(context) { it } else { None }
                });
            let Some((id, bytes, mut answer)) = finished else { break };
            if matches!(&answer, Ok(Some(value)) if value.len() + CALL_BYTES > MESSAGE_BYTES_MAX) {
                answer =
                    Err(Error::new(ErrorKind::TooLarge, "the answer is too large for a guest"));
            }
            self.held_bytes -= bytes;
            push_frame(&mut self.outbox.bytes, &FromHost::Answer(id, unless_stopped(answer)?));
        }
        Ok(())
    }

    /// Returns once the engine has decided each swap. It first lets other processes have the tables.
    pub(super) fn finish_swaps(&mut self) {
        self.turns.end_all();
        let undecided = self.swaps.drain(..).filter(|(submitted, _)| submitted.peek().is_none());
        undecided.for_each(|(submitted, _)| drop(block_on(submitted.reply(&*self.engine))));
    }

    /// The same for each commit.
    pub(super) fn finish_turns(self) {
        block_on(self.steps.count());
    }
}
