//! Whether a server syncs its append-only file before it answers.

use std::collections::HashMap;

use redis::{Cmd, InfoDict, cmd};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Log {
    Synced,
    /// Hosted services often forbid `CONFIG`.
    Unknown,
    NotWhileRewriting,
    EverySecond,
    Never,
    Off,
}

impl Log {
    pub(crate) fn request() -> Cmd {
        cmd("CONFIG").arg("GET").arg("appendfsync").arg("no-appendfsync-on-rewrite").clone()
    }

    /// `config` is the reply to [`request`](Self::request), if the server gave one.
    pub(crate) fn of(info: &InfoDict, config: Option<HashMap<String, String>>) -> Self {
        let setting = |name| Some(config.as_ref()?.get(name)?.as_str());
        let is_on = info.get::<bool>("aof_enabled");
        match (is_on, setting("appendfsync"), setting("no-appendfsync-on-rewrite")) {
            (Some(false), ..) => Self::Off,
            (_, Some("no"), _) => Self::Never,
            (_, Some("everysec"), _) => Self::EverySecond,
            (_, _, Some("yes")) => Self::NotWhileRewriting,
            (Some(true), Some("always"), Some("no")) => Self::Synced,
            _ => Self::Unknown,
        }
    }

    /// The setting at fault, and what to change.
    pub(crate) fn flaw(self) -> Option<&'static str> {
        match self {
            Self::Synced | Self::Unknown => None,
            Self::NotWhileRewriting => Some("its no-appendfsync-on-rewrite is yes; set it to no"),
            Self::EverySecond => Some("its appendfsync is everysec; set it to always"),
            Self::Never => Some("its appendfsync is no; set it to always"),
            Self::Off => Some("its appendonly is no; set appendonly yes and appendfsync always"),
        }
    }
}
