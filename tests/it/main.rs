//! All integration tests, in one binary so that they link once.

mod claims;
mod cli;
mod closing;
mod consumer;
mod damage;
mod disk_faults;
mod expiry;
mod fingerprints;
mod fixtures;
mod full_disk;
mod fuzz_seeds;
mod http;
mod kill;
mod ledger;
mod model;
mod opening;
mod payments;
mod quotas;
mod run;
mod shared;
mod simulator;
mod stress;
mod support;
mod tables;

mod embedded_conformance {
    onceward_testkit::conformance_tests!(crate::support::embedded);
}

mod in_memory_conformance {
    onceward_testkit::conformance_tests!(crate::support::in_memory);
}
