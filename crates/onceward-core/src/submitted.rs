use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use crate::{Backend, Reply, Result, Swapped, Uncertain};

/// What an answer waits for, such as one of a backend's syncs. The default one needs no wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// One caller's wait for a ticket.
#[derive(Debug)]
pub struct Wait {
    /// What it waits for.
    pub ticket: Ticket,
    /// Where the backend has put its waker.
    pub waker_index: Option<u32>,
}

impl From<Ticket> for Wait {
    fn from(ticket: Ticket) -> Self {
        Self { ticket, waker_index: None }
    }
}

/// A swap on its way. Dropping this cancels nothing.
pub struct Submitted(Decision);

enum Decision {
    /// `None` once it was revealed.
    Made(Option<Swapped>, Wait),
    Pending(Reply<Swapped>),
}

impl Submitted {
    /// For an answer that only waits for a sync. Unlike a [`Reply`], it allocates nothing.
    #[inline(always)]
    pub fn decided(swapped: Swapped, ticket: Ticket) -> Self {
        Self(Decision::Made(Some(swapped), ticket.into()))
    }

    /// For a reply whose backend [contains](crate::callback::contain) the waker by itself.
    pub fn pending(reply: Reply<Swapped>) -> Self {
        Self(Decision::Pending(reply))
    }

    /// The answer, if it only waits for a sync. It must not be told to a caller yet.
    pub fn peek(&self) -> Option<&Swapped> {
        match &self.0 {
            Decision::Made(swapped, _) => swapped.as_ref(),
            Decision::Pending(_) => None,
        }
    }

    /// Resolves to the answer of `backend`, which must be the one that took the swap.
    pub fn reply(mut self, backend: &dyn Backend) -> impl Future<Output = Result<Swapped>> {
        poll_fn(move |context| self.poll(backend, context))
    }

    /// The same, for a future that owns its way to the backend.
    #[inline(always)]
    pub fn poll(
        &mut self,
        backend: &dyn Backend,
        context: &mut Context<'_>,
    ) -> Poll<Result<Swapped>> {
        let (swapped, wait) = match &mut self.0 {
            Decision::Made(swapped, wait) => (swapped, wait),
            Decision::Pending(reply) => return reply.as_mut().poll(context),
        };
        let durable = ready!(backend.poll_durable(wait, context));
        Poll::Ready(match (durable, swapped.take().expect("not polled after its end")) {
            (Ok(()), swapped) => Ok(swapped),
            (Err(error), Swapped::Applied(_)) => Err(error.uncertain()),
            (Err(error), Swapped::Refused(_)) => Err(error),
        })
    }
}

impl From<Reply<Swapped>> for Submitted {
    fn from(reply: Reply<Swapped>) -> Self {
        Self::pending(Box::pin(crate::callback::with_contained_waker(reply)))
    }
}
