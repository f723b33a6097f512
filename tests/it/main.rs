//! All integration tests, in one binary so that they link once.

mod atomic;
mod backups;
mod batches;
mod bounds;
mod callbacks;
mod checkout;
mod checkpoints;
mod claims;
mod claims_synced;
mod cli;
mod closing;
mod consumer;
mod damage;
mod disk_faults;
mod doubt;
mod drill;
mod encryption;
mod erasure;
mod errors;
mod executors;
mod expiry;
mod fingerprints;
mod fixtures;
mod full_disk;
mod fuzz_seeds;
mod grpc;
mod http;
mod kill;
mod ledger;
mod liveness;
mod machine;
mod model;
mod opening;
mod payments;
mod processes;
mod quotas;
mod reconciler;
mod run;
mod service;
mod shared;
mod simulator;
mod stress;
mod support;
mod tables;
mod typed;
mod waiting;
mod webhook;

mod embedded_conformance {
    onceward_testkit::conformance_tests!(crate::support::embedded);
}

mod in_memory_conformance {
    onceward_testkit::conformance_tests!(crate::support::in_memory);
}
