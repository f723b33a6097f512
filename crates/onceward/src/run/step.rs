//! Named steps, whose values are kept in the claim's recovery point.

use onceward_core::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Failure;
use super::encoding::{from_json, to_replayable_json};
use crate::Attempt;
use crate::progress::{Progress, Step};

const NAME_BYTES_MAX: usize = 255;

impl Attempt {
    /// Runs `work` as one step of a longer operation, and stores its value durably. In a later
    /// attempt the step returns that value, and does not run.
    ///
    /// `work` gets the step's own downstream key, which is the same in every attempt. **Send it with
    /// the step's call.** A step that failed or was cut off runs again, and only that key keeps the
    /// other side from acting twice. Each step costs two writes: one before it, and one after.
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
    /// # Errors
    /// Those of `work` and of the store. It is also an error, before `work` runs, if a step of this
    /// name has returned in this attempt, or if an earlier attempt had another name at this place. So
    /// call steps in a fixed order, and while keys are unfinished, add new ones only at the end.
    pub async fn step<T, Fut>(
        &self,
        name: &str,
        work: impl FnOnce(String) -> Fut,
    ) -> Result<T, Failure>
    where
        T: Serialize + DeserializeOwned,
        Fut: Future<Output = Result<T, Failure>>,
    {
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            let message = format!("a step's name must take 1 to {NAME_BYTES_MAX} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, message).into());
        }
        if let Some(json) =
            self.0.with_progress(|progress, called| enter(&progress, called, name))?
        {
            return Ok(from_json(json.as_bytes())?);
        }
        // Stored first, so that a later attempt notices if the step that was cut off has changed.
        // This also keeps an owner that has lost its claim from starting the step.
        self.store_step(name, None).await?;
        let value = work(self.0.claimed.step_key(name).unwrap_or_default()).await?;
        let json = String::from_utf8(to_replayable_json(&value)?)?;
        self.store_step(name, Some(json)).await?;
        Ok(value)
    }

    fn store_step(&self, name: &str, json: Option<String>) -> crate::Op<()> {
        let name = name.to_owned();
        self.0.renew(move |progress, called| {
            let (mut steps, step) = (progress.steps, Step { name: &name, json: json.as_deref() });
            match steps.iter_mut().find(|known| known.name == name) {
                Some(Step { json: Some(_), .. }) => return Err(repeated(&name)),
                Some(known) => *known = step,
                None => {
                    steps.push(step);
                    *called = steps.len();
                }
            }
            Ok(Some(Progress { steps, own: progress.own }.encode()))
        })
    }
}

fn repeated(name: &str) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("the step {name:?} was called twice; each needs its own name"),
    )
}

/// Checks the step against those of earlier attempts, and returns its value if it has one. The first
/// `called` steps have been reached in this attempt.
fn enter(progress: &Progress<'_>, called: &mut usize, name: &str) -> Result<Option<String>> {
    let (reached, ahead) = progress.steps.split_at(progress.steps.len().min(*called));
    match (reached.iter().find(|step| step.name == name), ahead.first()) {
        (Some(Step { json: Some(_), .. }), _) => Err(repeated(name)),
        // It failed in this attempt and is tried again, or no attempt has come this far.
        (Some(_), _) | (None, None) => Ok(None),
        (None, Some(earlier)) if earlier.name == name => {
            *called += 1;
            Ok(earlier.json.map(String::from))
        }
        (None, Some(earlier)) => {
            let message = format!(
                "step {} is {name:?}, but was {:?} in an earlier attempt: the steps have changed",
                *called + 1,
                earlier.name
            );
            Err(Error::new(ErrorKind::Conflict, message))
        }
    }
}
