//! All integration tests, in one binary so that they link once.

mod claims;
mod closing;
mod consumer;
mod damage;
mod disk_faults;
mod expiry;
mod fingerprints;
mod full_disk;
mod kill;
mod ledger;
mod model;
mod opening;
mod quotas;
mod run;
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
