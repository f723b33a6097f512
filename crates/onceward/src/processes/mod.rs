//! Several processes on one embedded store.
//!
//! The one that holds the directory's lock is the *host*, and runs the engine. The others are
//! *guests*, which send their swaps over a Unix socket. docs/design.md says why a change of host is
//! safe, and `tests/it/processes/model.rs` checks that.
//!
//! | side | files |
//! |---|---|
//! | both | `wire.rs` has the messages, `channel.rs` carries them, and `socket.rs` connects. `presence.rs` shows who is alive. |
//! | the host | `listener.rs` accepts, and `host.rs` admits guests and ends the claims of dead ones. `session.rs` serves one guest, with `calls.rs` and `turns.rs`. |
//! | a guest | `link.rs` keeps each write until a host has answered it. `guest_tables.rs` runs closures. |
//! | a process | `join.rs` finds its role, `member.rs` changes it, and `backend.rs` sends each call where it must go. |
//! | the tool | `tool.rs` |

mod backend;
mod calls;
mod channel;
mod guest_tables;
mod host;
mod join;
mod link;
pub(crate) mod listener;
pub(crate) mod member;
pub(crate) mod presence;
mod session;
mod socket;
#[cfg(test)]
mod tests;
pub(crate) mod tool;
mod turns;
pub(crate) mod wire;
