//! What the driver's errors mean for a call.

use onceward::{Error, ErrorKind};
use onceward_remote::Fault;

/// The driver's own `Display` leaves out the cause. A server's detail is left out here, because it
/// may quote a row.
pub(crate) fn describe(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    let lines: Vec<_> =
        chain.filter_map(|error| Some(error.to_string().lines().next()?.to_owned())).collect();
    lines.join(": ")
}

pub(crate) fn of_query(error: tokio_postgres::Error) -> Fault {
    let text = describe(&error);
    let refused = |kind| Fault::Refused(Error::new(kind, format!("PostgreSQL refused: {text}")));
    // The codes are those of the manual's appendix, "PostgreSQL Error Codes".
    match error.code().map(|code| code.code()) {
        Some("53100") => refused(ErrorKind::StorageFull),
        Some("XX001" | "XX002") => refused(ErrorKind::Damaged),
        // A failover leaves a read-only server behind; the rest are conflicts and shortages.
        Some(code) if code == "25006" || code.starts_with("40") || code.starts_with("53") => {
            Fault::NotReached(text)
        }
        // A broken connection, or a server that stops or cancels, perhaps after the commit.
        Some(code) if !code.starts_with("08") && !code.starts_with("57") => {
            refused(ErrorKind::Unavailable)
        }
        _ => Fault::ReplyLost(text),
    }
}

pub(crate) fn of_connecting(error: deadpool_postgres::PoolError) -> Fault {
    let deadpool_postgres::PoolError::Backend(error) = error else {
        return Fault::NotReached(error.to_string());
    };
    match of_query(error) {
        Fault::ReplyLost(text) => Fault::NotReached(text),
        other => other,
    }
}
