use onceward_testkit::disk::Fault;
use onceward_testkit::sim::{Faults, Report, run_seed};
use onceward_testkit::{actions, stack};

#[test]
fn hundreds_of_power_cuts_break_no_guarantee() {
    let mut total = Report::default();
    (0..24).for_each(|seed| total += run_seed(seed, 1000, Faults::Random));
    let exercised = [
        total.kills,
        total.failed_openings,
        total.transactions,
        total.refusals,
        total.sweeps_that_freed,
        total.laps,
        total.erasures_checked,
    ];
    assert!(total.power_cuts >= 500 && exercised.iter().all(|&count| count >= 10), "{total:?}");
}

#[test]
fn with_claims_synced_a_power_cut_loses_only_successes() {
    let mut total = Report::default();
    (0..24).for_each(|seed| total += run_seed(seed, 1000, Faults::RandomWithClaimsSynced));
    assert!(total.power_cuts >= 200 && total.successes_lost >= 2, "{total:?}");
}

#[test]
fn a_seed_repeats_exactly() {
    assert_eq!(run_seed(7, 500, Faults::Random), run_seed(7, 500, Faults::Random));
}

fn at_every_operation(fault: Fault) {
    let (seed, steps) = (2, 400);
    let workload = run_seed(seed, steps, Faults::None);
    assert!(
        workload.sweeps_that_freed > 0 && workload.laps > 0 && workload.power_cuts > 0,
        "{workload:?}"
    );
    let struck = (0..workload.io_operations)
        .map(|operation| run_seed(seed, steps, Faults::At(operation, fault)).faults);
    assert!(struck.sum::<u64>() > workload.io_operations / 10 * 9);
}

#[test]
fn a_crash_at_every_io_operation_breaks_no_guarantee() {
    at_every_operation(Fault::Halt);
}

#[test]
fn a_fault_at_every_io_operation_breaks_no_guarantee() {
    at_every_operation(Fault::Fail);
}

#[test]
fn a_whole_service_has_each_effect_once_and_replays_its_first_answer() {
    let mut total = stack::Counts::default();
    (0..500).for_each(|seed| total += stack::run_seed(seed));
    let stack::Counts { effects, deduplicated, later_attempts, replays, doubts, losses } = total;
    let counts = [effects, deduplicated, later_attempts, replays, doubts, losses];
    assert!(counts.iter().all(|&count| count > 200), "{total:?}");
}

#[test]
fn a_migration_that_is_cut_off_anywhere_opens_whole() {
    assert!(actions::migration() > 100);
}

#[test]
fn a_compaction_that_is_cut_off_anywhere_loses_nothing_and_can_be_finished() {
    assert!(actions::compaction() > 100);
}

#[test]
fn a_backup_or_salvage_that_is_cut_off_anywhere_is_refused_untouched() {
    assert!(actions::copies() > 100);
}

#[test]
fn a_later_backup_that_is_cut_off_anywhere_leaves_a_whole_one() {
    assert!(actions::later_backup() > 100);
}

#[test]
fn a_purge_import_or_resolve_that_is_cut_off_anywhere_harms_no_other_key() {
    assert!(actions::changes() > 100);
}

#[test]
fn an_erasure_that_is_cut_off_anywhere_is_finished_later() {
    assert!(actions::erasure() > 100);
}

#[test]
fn copying_that_is_cut_off_anywhere_loses_nothing_and_can_be_finished() {
    assert!(actions::copying() > 100 && actions::catalog_rewrite() > 100);
}
