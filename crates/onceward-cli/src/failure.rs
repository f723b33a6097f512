//! Why a command failed, and the exit code that says so.

use std::fmt::Display;
use std::io;
use std::path::Path;

use onceward::ErrorKind;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

pub(crate) const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  any other failure
  2  wrong arguments
  3  no such store or key
  4  the store is damaged, or a salvage lost something
  5  another process holds the store
  6  not confirmed
  7  done in part: lines were not imported, or keys not purged or resolved";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// The reader of our output has all it wants, as `head` does.
    ReaderLeft = 0,
    Failed = 1,
    Usage = 2,
    NotFound = 3,
    Damaged = 4,
    Locked = 5,
    NotConfirmed = 6,
    Partial = 7,
}

#[derive(Debug)]
pub(crate) struct Failure {
    exit: Exit,
    message: String,
    /// If it is an error of the store.
    kind: Option<ErrorKind>,
}

impl Exit {
    pub(crate) fn because(self, message: impl Display) -> Failure {
        Failure { exit: self, message: message.to_string(), kind: None }
    }
}

impl Failure {
    pub(crate) fn of_file(action: &str, path: &Path, error: impl Display) -> Self {
        Exit::Failed.because(format!("cannot {action} {path:?}: {error}"))
    }

    /// Whether the input was at fault, and not the store.
    pub(crate) fn is_usage(&self) -> bool {
        self.exit == Exit::Usage
    }

    pub(crate) fn kind(&self) -> Option<ErrorKind> {
        self.kind
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn exit(&self) -> Exit {
        self.exit
    }
}

impl From<onceward::Error> for Failure {
    fn from(error: onceward::Error) -> Self {
        let kind = error.kind();
        let failure = match kind {
            ErrorKind::InvalidInput | ErrorKind::TooLarge => Exit::Usage.because(error),
            ErrorKind::NotAStore => Exit::NotFound.because(error),
            ErrorKind::Damaged => Exit::Damaged.because(error),
            ErrorKind::Locked => Exit::Locked.because(error),
            ErrorKind::Encryption => {
                Exit::Failed.because(format!("{error}. The tool takes keys in --key-file"))
            }
            _ => Exit::Failed.because(error),
        };
        Self { kind: Some(kind), ..failure }
    }
}

/// For standard output. Files go through [`Failure::of_file`].
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let left = error.kind() == io::ErrorKind::BrokenPipe;
        (if left { Exit::ReaderLeft } else { Exit::Failed })
            .because(format!("cannot write: {error}"))
    }
}
