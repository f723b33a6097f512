//! Trying until a deadline.

use std::time::Duration;

use onceward_core::{Error, ErrorKind, Result, Uncertain};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{Fault, Server, Timeout, Tried};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// One call's time, and what became of its tries.
pub(crate) struct Tries {
    timeout: Timeout,
    deadline: Instant,
    pub(crate) lost_a_reply: bool,
}

impl Tries {
    pub(crate) fn starting_now(timeout: Timeout) -> Self {
        Self { timeout, deadline: Instant::now() + timeout.0, lost_a_reply: false }
    }

    pub(crate) async fn run<S: Server, T, F: Future<Output = Tried<T>>>(
        &mut self,
        server: &S,
        try_once: impl Fn() -> F,
    ) -> Result<T> {
        let (mut pause, mut cause) = (FIRST_PAUSE, "an earlier call on the key hung".to_owned());
        while let now = Instant::now()
            && now < self.deadline
        {
            let whole_try = now + self.timeout.for_one_try();
            match timeout_at(whole_try.min(self.deadline), try_once()).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(Fault::Refused(error))) => return Err(error),
                Ok(Err(Fault::NotReached(text))) => cause = text,
                Ok(Err(Fault::ReplyLost(text))) => (cause, self.lost_a_reply) = (text, true),
                Err(_elapsed) => {
                    if whole_try <= self.deadline {
                        server.distrust_connection();
                        cause = "it does not answer".into();
                    }
                    self.lost_a_reply = true;
                }
            }
            sleep(pause.min(self.deadline.saturating_duration_since(Instant::now()))).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        let message = format!("{} is unavailable after {:?}: {cause}", S::NAME, self.timeout.0);
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// The error of a write, marked if a try may have landed.
    pub(crate) fn of_write(&self, error: Error) -> Error {
        if self.lost_a_reply { error.uncertain() } else { error }
    }
}
