//! One request from its claim to its stored response. Every adapter calls `admission`, then `run`.

pub(crate) mod admission;
pub(crate) mod background;
pub(crate) mod completion;
pub(crate) mod handover;
pub(crate) mod identify;
pub(crate) mod refusal;
pub(crate) mod result;
pub(crate) mod run;
pub(crate) mod settings;
