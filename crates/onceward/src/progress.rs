//! A recovery point as it is stored: the caller's own bytes, or those and the named steps.

use onceward_core::codec;
use serde::{Deserialize, Serialize};

/// It starts a recovery point that has steps. A caller's own bytes that start with it are wrapped.
const MAGIC: &[u8] = b"\0onceward steps\0";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Step<'a> {
    pub(crate) name: &'a str,
    /// `None` from the step's start until its value is stored.
    pub(crate) json: Option<&'a str>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Progress<'a> {
    #[serde(borrow)]
    pub(crate) steps: Vec<Step<'a>>,
    /// What `save_progress` was last given.
    pub(crate) own: Option<&'a [u8]>,
}

impl<'a> Progress<'a> {
    pub(crate) fn decode(stored: &'a [u8]) -> Self {
        let wrapped = stored.strip_prefix(MAGIC).and_then(|rest| codec::decode(rest).ok());
        wrapped.unwrap_or(Self { steps: Vec::new(), own: Some(stored) })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        match self.own {
            Some(own) if self.steps.is_empty() && !own.starts_with(MAGIC) => own.into(),
            _ => [MAGIC, &codec::encode(self)].concat(),
        }
    }
}

pub(crate) fn own_part(stored: &[u8]) -> Option<&[u8]> {
    Progress::decode(stored).own
}
