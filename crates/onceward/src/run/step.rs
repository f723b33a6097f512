//! Named steps, whose values are kept in the claim's recovery point.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures_lite::future::{yield_now, zip};
use onceward_core::{Error, ErrorKind, Result, Token};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::claim::attempt::Attempt;
use crate::claim::ownership::Ownership;
use crate::codec::progress::{Ending, StepIndex};
use crate::run::encoding::{NOT_REPLAYABLE, from_json, to_replayable_json};
use crate::run::failure::{Failure, Kind};

const NAME_BYTES_MAX: usize = 255;
/// An error's text is cut to this many characters for a later attempt.
const ERROR_CHARS_MAX: usize = 1000;

thread_local! {
    /// The step whose work this thread is polling, and the token of its claim.
    static CURRENT: Cell<Option<(Token, StepIndex)>> = const { Cell::new(None) };
}

impl Attempt {
    /// Runs `work` as one step of a longer operation, and stores its value durably. In a later
    /// attempt the step returns that value, and does not run.
    ///
    /// `work` gets the step's own downstream key, which is the same in every attempt. **Send it with
    /// the step's call.** A step that was cut off runs again, and only that key keeps the other side
    /// from acting twice. Each step costs two writes: one before it, and one after.
    ///
    /// ```
    /// use onceward::{Attempt, Failure, Store};
    ///
    /// async fn order(attempt: Attempt) -> Result<String, Failure> {
    ///     let charge = attempt.step("charge", async |key| Ok(format!("charge {key}"))).await?;
    ///     let is_up = attempt.number() > 1;
    ///     attempt.step("mail", async |_key| if is_up { Ok(()) } else { Err("no mail server".into()) }).await?;
    ///     Ok(charge)
    /// }
    ///
    /// let tenant = Store::in_memory()?.tenant("shop")?;
    /// let send = || tenant.run("order-1", &"book", order).resume().blocking();
    /// assert!(send().is_err());
    /// let steps = tenant.get("order-1").blocking()?.unwrap().steps();
    /// assert_eq!(send()?.value, format!("charge {}", steps[0].downstream_key));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// Once a step has begun, the key can no longer be released: it stays in doubt until an attempt
    /// finishes it.
    ///
    /// # In a later attempt
    /// The handler takes the same path as before, however it nests, joins or races its steps. Await
    /// a nested step inside its outer one, and do not spawn it. A race against anything but a step,
    /// such as a timer, may go another way.
    ///
    /// | the step had | it now |
    /// |---|---|
    /// | a value or a [refusal](Failure::refuse) | returns that |
    /// | another error, from which the handler went on to another step | returns an error of the same [kind](Failure::kind) and text |
    /// | any other error, or was cut off | runs again |
    /// | a value that could not be stored, such as NaN or one over the limit | returns an error, and does not run |
    ///
    /// # Errors
    /// Those of `work` and of the store. Before `work` runs, it is also an error if a step of this
    /// name is running or has returned a value in this attempt, or if the steps have changed. They
    /// have if a step of an earlier attempt is not called within 2 seconds, plus twice the time that
    /// the earlier attempt took to reach it. So while keys are unfinished, add steps only at the end.
    pub async fn step<T, Fut>(
        &self,
        name: &str,
        work: impl FnOnce(String) -> Fut,
    ) -> Result<T, Failure>
    where
        T: Serialize + DeserializeOwned,
        Fut: Future<Output = Result<T, Failure>>,
    {
        let call = StepCall::new(&self.0, name)?;
        let turn = self.0.steps().wait_for_turn(call.index).await;
        if turn.is_err() {
            // The replay may have learned what the next attempt must do differently.
            self.0.store_steps().await?;
        }
        let result = match turn? {
            Some(ending) => result_of(ending),
            None => call.run(|| work(self.0.claimed.step_key(name).unwrap_or_default())).await,
        };
        result.map_err(Failure::of_a_step)
    }
}

struct StepCall<'a> {
    ownership: &'a Arc<Ownership>,
    index: StepIndex,
}

impl<'a> StepCall<'a> {
    fn new(ownership: &'a Arc<Ownership>, name: &str) -> Result<Self> {
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            let message = format!("a step's name must take 1 to {NAME_BYTES_MAX} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        ownership.store.refuse_fork()?;
        let current = CURRENT.get().filter(|(token, _)| *token == ownership.claimed.version.token);
        let (parent, room_bytes) = (current.map(|(_, index)| index), ownership.room_for_steps());
        let index =
            ownership.steps().change(|replay, now| replay.call(name, parent, room_bytes, now));
        Ok(Self { ownership, index: index? })
    }

    async fn run<T, Fut>(&self, work: impl FnOnce() -> Fut) -> Result<T, Failure>
    where
        T: Serialize + DeserializeOwned,
        Fut: Future<Output = Result<T, Failure>>,
    {
        let (ownership, index) = (self.ownership, self.index);
        // Stored first, so that a later attempt knows of a step that was cut off. This also keeps
        // an owner that has lost its claim from starting the step.
        let stored = ownership.store_steps().into_future();
        // It yields even if the write is answered at once. Otherwise the next step of a join would
        // be called only after this one's error, and be taken for its fallback.
        let mut result = match zip(stored, yield_now()).await.0 {
            Ok(()) => {
                let mut work = pin!(async { work().await });
                poll_fn(|context| self.as_current(|| work.as_mut().poll(context))).await
            }
            Err(error) => Err(error.into()),
        };
        let (ending, mut not_stored) = ending_of(&result);
        let (is_final, room_bytes) = (ending.is_final(), ownership.room_for_steps());
        let is_known = !matches!(ending, Ending::Unknown(_));
        if !ownership.steps().change(|replay, _| replay.end(index, ending, room_bytes)) && is_final
        {
            let message = format!("the steps' values are over their limit of {room_bytes} bytes");
            not_stored = Some(Error::new(ErrorKind::TooLarge, message));
        }
        // An unknown outcome is stored with the next step, if the handler goes on to one.
        if is_known && let Err(error) = ownership.store_steps().await {
            ownership.steps().change(|replay, _| replay.note_lost_write());
            (result, not_stored) = (Err(error.clone().into()), Some(error));
        }
        not_stored.inspect(|it| {
            ownership.store.counters.note_result_not_stored(&ownership.claimed.id, it)
        });
        ownership.steps().change(|replay, now| replay.note_return(index, now));
        result
    }

    /// Makes each step that `poll` calls a child of this one.
    fn as_current<T>(&self, poll: impl FnOnce() -> T) -> T {
        struct Restore(Option<(Token, StepIndex)>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let this = (self.ownership.claimed.version.token, self.index);
        let _outer = Restore(CURRENT.replace(Some(this)));
        poll()
    }
}

impl Drop for StepCall<'_> {
    fn drop(&mut self) {
        self.ownership.steps().change(|replay, now| replay.note_drop(self.index, now));
    }
}

/// What to record of a step's result, and why its JSON is missing if it is.
fn ending_of<T: Serialize + DeserializeOwned>(
    result: &Result<T, Failure>,
) -> (Ending, Option<Error>) {
    let with_json = |ending: fn(Option<String>) -> Ending, json: Result<Vec<u8>>| match json {
        Ok(json) => (ending(String::from_utf8(json).ok()), None),
        Err(error) => (ending(None), Some(error)),
    };
    let text = |cause: &dyn ToString| cause.to_string().chars().take(ERROR_CHARS_MAX).collect();
    match result.as_ref().map_err(|failure| &failure.kind) {
        Ok(value) => with_json(Ending::Value, to_replayable_json(value)),
        Err(Kind::Refused(json)) => with_json(Ending::Refused, json.clone()),
        Err(Kind::NothingHappened(cause)) => (Ending::NothingHappened(text(cause)), None),
        Err(Kind::Unknown(cause)) => (Ending::Unknown(text(cause)), None),
    }
}

fn result_of<T: DeserializeOwned>(ending: Ending) -> Result<T, Failure> {
    let bytes = |json: Option<String>| json.map_or(NOT_REPLAYABLE.into(), String::into_bytes);
    match ending {
        Ending::Value(json) => Ok(from_json(&bytes(json))?),
        Ending::Refused(json) => Err(Failure::new(Kind::Refused(Ok(bytes(json))))),
        Ending::NothingHappened(text) => Err(Failure::nothing_happened(text)),
        Ending::Unknown(text) => Err(text.into()),
    }
}
