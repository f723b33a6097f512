//! What onceward's tests and fuzz targets share.

pub mod actions;
pub mod conformance;
pub mod damage;
pub mod dice;
pub mod disk;
pub mod fuzz;
pub mod ledger;
pub mod model;
pub mod processes;
pub mod sim;
pub mod stack;
mod support;

pub use support::{SimClock, claimed, fingerprint, poll_once, recovered, small_config};
