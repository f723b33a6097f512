//! What a driver's errors mean for a call.

use onceward::{Error, ErrorKind};
use onceward_remote::Fault;

/// Why a statement gave no rows.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The SQLSTATE, if the server sent one.
    pub code: Option<String>,
    /// See [`describe`].
    pub text: String,
    /// Whether the statement may have been sent.
    pub sent: bool,
}

/// An error with its causes, which a driver's own `Display` leaves out. A server's detail is left
/// out here, because it may quote a row.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut text = String::new();
    for error in std::iter::successors(Some(error), |error| error.source()) {
        let line = error.to_string().lines().next().unwrap_or_default().to_owned();
        if !text.contains(&line) {
            text += if text.is_empty() { "" } else { ": " };
            text += &line;
        }
    }
    text
}

impl Failure {
    /// A failure to connect that the server had no part in.
    pub fn not_sent(text: impl Into<String>) -> Self {
        Self { code: None, text: text.into(), sent: false }
    }

    /// A commit that the server has made, although a synchronous standby may lack it.
    pub fn cancelled_wait() -> Self {
        let text = "its wait for a synchronous standby was cancelled".into();
        Self { code: Some("57014".into()), text, sent: true }
    }

    /// The same failure, for a statement that was still waiting for its connection.
    pub fn before_sending(self) -> Self {
        Self { sent: false, ..self }
    }

    /// Whether the connection can be used again. A failover leaves a read-only server behind.
    pub fn keeps_connection(&self) -> bool {
        let code = self.code.as_deref();
        // A standby answers 25006 or 55000. After 0A000 or 26000, a prepared statement is stale or gone.
        code == Some("57014")
            || !self.hides_outcome() && !matches!(code, Some("25006" | "55000" | "0A000" | "26000"))
    }

    /// The error of a step in a caller's transaction, which only the caller can try again.
    pub(crate) fn in_transaction(&self, step: &str) -> Error {
        let kind = match self.code.as_deref() {
            // A serialisation failure, and a deadlock.
            Some("40001" | "40P01") => ErrorKind::Conflict,
            _ => ErrorKind::Unavailable,
        };
        let code = self.code.as_ref().map(|code| format!(" (SQLSTATE {code})"));
        Error::new(kind, format!("cannot {step}: {}{}", self.text, code.unwrap_or_default()))
    }

    /// A broken connection, or a server that stops or cancels, perhaps after the commit.
    pub(crate) fn hides_outcome(&self) -> bool {
        self.code.as_ref().is_none_or(|code| code.starts_with("08") || code.starts_with("57"))
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        if failure.hides_outcome() {
            return if failure.sent { Self::ReplyLost } else { Self::NotReached }(failure.text);
        }
        let Failure { code, text, .. } = failure;
        let refused = |kind| Self::Refused(Error::new(kind, format!("PostgreSQL refused: {text}")));
        // The codes are those of the manual's appendix, "PostgreSQL Error Codes".
        match code.as_deref().unwrap_or_default() {
            "53100" => refused(ErrorKind::StorageFull),
            "XX001" | "XX002" => refused(ErrorKind::Damaged),
            // A read-only server, a lock's time-out, conflicts and shortages.
            "25006" | "55000" | "55P03" => Self::NotReached(text),
            code if code.starts_with("40") || code.starts_with("53") => Self::NotReached(text),
            _ => refused(ErrorKind::Unavailable),
        }
    }
}
