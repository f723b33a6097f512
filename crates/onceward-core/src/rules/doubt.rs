//! The rule for doubt.
//!
//! A key is finished, or new again, only because its owner or an operator said so, or because a
//! finished key's TTL ran out. A status code is weak evidence of what the owner means, since a
//! handler may pass on the answer of a service that it called after it had charged a card.

/// What a handler's answer says, in any protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// The work was done.
    Success,
    /// The request has the wrong form or address.
    Rejected,
    /// The caller is not let in just now, for lack of credentials or of capacity.
    NotAdmitted,
    /// The handler was cut off.
    TimedOut,
    /// Something broke.
    ServerError,
    /// The work was refused for good.
    Refused,
}

/// Whether the caller sends a request again after every answer but a success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redelivery {
    /// No: an error can be final.
    No,
    /// Yes, as a webhook's sender does.
    UntilSuccess,
}

/// What is known of an attempt beside its answer.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    /// Whether the handler ever had to wait. One that did not has called no other service.
    pub has_waited: bool,
    /// Whether a step has begun and not ended, in this attempt or an earlier one.
    pub has_open_step: bool,
    /// Whether a later attempt could finish the work: it has a recovery point, a step or a stored
    /// request, or its caller resumes.
    pub is_resumable: bool,
    /// What the caller does about an error.
    pub redelivery: Redelivery,
}

/// What becomes of a key when its attempt ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conclusion {
    /// The answer is stored as a success.
    Completed,
    /// The answer is stored as a final refusal.
    Failed,
    /// The key is released.
    Released,
    /// See [`State::TurnedAway`](crate::State::TurnedAway).
    TurnedAway,
    /// The key is abandoned.
    InDoubt,
}

/// Judges an answer whose handler has not said what it means for the key. The first arm that fits
/// decides. Those that release the key or turn it away are the only exceptions to the rule.
pub fn conclude(report: Report, evidence: Evidence) -> Conclusion {
    match report {
        Report::Success => Conclusion::Completed,
        _ if evidence.has_open_step => Conclusion::InDoubt,
        Report::Rejected if !evidence.has_waited => Conclusion::Released,
        Report::TimedOut => Conclusion::InDoubt,
        _ if evidence.redelivery == Redelivery::UntilSuccess => Conclusion::TurnedAway,
        Report::NotAdmitted if !evidence.has_waited => Conclusion::TurnedAway,
        Report::Rejected | Report::NotAdmitted => Conclusion::InDoubt,
        Report::ServerError if evidence.is_resumable => Conclusion::InDoubt,
        Report::ServerError | Report::Refused => Conclusion::Failed,
    }
}
