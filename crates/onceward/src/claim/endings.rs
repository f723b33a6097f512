//! The last write of a claim, alone or in a batch.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use onceward_core::rules::Action;
use onceward_core::{BoxFuture, Caller, Result};

use crate::base::executor::{block_on, is_yield_due};
use crate::base::op::{Op, Start};
use crate::base::reentry::refuse_reentry;
use crate::claim::guard::Claim;
use crate::state::sent::Sent;
use crate::state::store::StoreState;

/// The call that ends one claim. It is its own future, which spares the hot path an allocation.
pub(super) struct EndCall {
    /// `None` once it has ended.
    claim: Option<Claim>,
    has_result: bool,
    /// Whether it counts toward a yield, which it does unless it blocks or has had to wait.
    may_yield: bool,
    stage: Stage,
}

enum Stage {
    NotSent(Result<Action>),
    Sent(Sent),
    /// It has its answer, and lets other tasks run first.
    Yielded(Result<()>),
    Over,
}

impl EndCall {
    #[inline]
    pub(super) fn op(claim: Claim, action: Result<Action>) -> Op<()> {
        let has_result = has_result(&action);
        Op(Box::new(Self {
            claim: Some(claim),
            has_result,
            may_yield: false,
            stage: Stage::NotSent(action),
        }))
    }
}

fn has_result(action: &Result<Action>) -> bool {
    !matches!(action, Ok(Action::Release | Action::TurnAway(_)))
}

impl Start<()> for EndCall {
    fn start(mut self: Box<Self>, caller: Caller) -> BoxFuture<Result<()>> {
        if let Err(refusal) = refuse_reentry(caller) {
            return onceward_core::ready(Err(refusal));
        }
        if let (Some(claim), Stage::NotSent(action)) =
            (&self.claim, std::mem::replace(&mut self.stage, Stage::Over))
        {
            let (ownership, store) = (claim.ownership(), &claim.ownership().store);
            let sent = match store.refuse_fork().and(action) {
                Ok(action) => store.send(&mut ownership.last_swap(action), caller),
                Err(error) => onceward_core::ready(Err(error)).into(),
            };
            (self.stage, self.may_yield) = (Stage::Sent(sent), caller == Caller::Async);
        }
        Box::into_pin(self)
    }
}

impl Future for EndCall {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { claim: guard, has_result, may_yield, stage } = &mut *self;
        let (Some(claim), Stage::Sent(sent)) = (&guard, &mut *stage) else {
            let Stage::Yielded(ended) = std::mem::replace(stage, Stage::Over) else {
                panic!("the call was polled after its end")
            };
            return Poll::Ready(ended);
        };
        let reply = sent.poll(&claim.ownership().store, context);
        *may_yield &= reply.is_ready();
        let ended = claim.ownership().judge_ending(ready!(reply), *has_result);
        *guard = None;
        if *may_yield && is_yield_due(Caller::Async, 1) {
            *stage = Stage::Yielded(ended);
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(ended)
    }
}

/// Ends each claim with its action. One whose action is an error is abandoned.
pub(crate) async fn end_all(
    store: &StoreState,
    endings: Vec<(Claim, Result<Action>)>,
    caller: Caller,
) -> Vec<Result<()>> {
    let (mut answers, mut unsent) =
        (Vec::with_capacity(endings.len()), Unsent(endings.into_iter()));
    while unsent.0.len() > 0 {
        store.room_for_window().await;
        let mut claims = Vec::with_capacity(unsent.0.len());
        let swaps = unsent.0.by_ref().filter_map(|(claim, action)| {
            let has_result = has_result(&action);
            let swap = action.map(|action| claim.ownership().last_swap(action));
            claims.push((claim, has_result, swap.as_ref().err().cloned()));
            swap.ok()
        });
        let mut sent = store.send_window(swaps, caller);
        let mut sent = sent.iter_mut();
        for (claim, has_result, error) in claims {
            let swapped = match error {
                Some(error) => Err(error),
                None => sent.next().expect("one for each swap").reply(store).await,
            };
            answers.push(claim.ownership().judge_ending(swapped, has_result));
        }
    }
    answers
}

/// The endings that wait for their window. Their work is done, so they are sent even if the call
/// is dropped. A thread does that window by window, while their claims stay open and are renewed.
struct Unsent(std::vec::IntoIter<(Claim, Result<Action>)>);

impl Drop for Unsent {
    fn drop(&mut self) {
        let endings = Vec::from_iter(&mut self.0);
        let Some(store) = endings.first().map(|(claim, _)| claim.ownership().store.clone()) else {
            return;
        };
        let send = move || drop(block_on(end_all(&store, endings, Caller::Async)));
        // Without a thread the claims are dropped, which leaves their keys in doubt.
        drop(std::thread::Builder::new().name("onceward-endings".into()).spawn(send));
    }
}
