//! Trying until a deadline.

use std::time::Duration;

use onceward_core::{Error, ErrorKind, Result, Uncertain};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::server::{Fault, Server, Tried};
use crate::settings::Timeout;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// One call's time, and what became of its tries.
pub(crate) struct Tries {
    timeout: Timeout,
    deadline: Instant,
    /// Why the last try failed.
    cause: Option<String>,
    pub(crate) lost_a_reply: bool,
}

/// One whole try, which gives up on a connection that does not answer.
pub(crate) async fn try_once<T>(
    server: &impl Server,
    allowed: Timeout,
    work: impl Future<Output = Tried<T>>,
) -> Tried<T> {
    timeout(allowed.for_one_try(), work).await.unwrap_or_else(|_elapsed| {
        server.distrust_connection();
        Err(Fault::ReplyLost("it does not answer".into()))
    })
}

impl Tries {
    pub(crate) fn starting_now(timeout: Timeout) -> Self {
        Self { timeout, deadline: Instant::now() + timeout.0, cause: None, lost_a_reply: false }
    }

    pub(crate) fn has_a_whole_try(&self) -> bool {
        Instant::now() + self.timeout.for_one_try() <= self.deadline
    }

    pub(crate) fn note(&mut self, fault: &Fault) {
        if let Fault::NotReached(text) | Fault::ReplyLost(text) = fault {
            self.cause = Some(text.clone());
        }
        self.lost_a_reply |= matches!(fault, Fault::ReplyLost(_));
    }

    pub(crate) async fn run<S: Server, T, F: Future<Output = Tried<T>>>(
        &mut self,
        server: &S,
        work: impl Fn() -> F,
    ) -> Result<T> {
        let mut pause = FIRST_PAUSE;
        while Instant::now() < self.deadline {
            match timeout_at(self.deadline, try_once(server, self.timeout, work())).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(Fault::Refused(error))) => return Err(error),
                Ok(Err(fault)) => self.note(&fault),
                Err(_out_of_time) => self.lost_a_reply = true,
            }
            sleep(pause.min(self.deadline.saturating_duration_since(Instant::now()))).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        let cause = self.cause.as_deref().unwrap_or("an earlier call on the key hung");
        let message = format!("{} is unavailable after {:?}: {cause}", S::NAME, self.timeout.0);
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// The error of a write, marked if a try may have landed.
    pub(crate) fn of_write(&self, error: Error) -> Error {
        if self.lost_a_reply { error.uncertain() } else { error }
    }
}
