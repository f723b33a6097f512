//! What every backend must do. Each case gets a function that opens a new, empty store.
//!
//! The cases run on real time, as a server's clock cannot be moved. They wait for deadlines to
//! pass, and never count on being quick.

pub mod batches;
pub mod claims;
pub mod doubt;
pub mod erasure;
pub mod moving;
pub mod records;
pub mod recovery;
pub mod statuses;
pub mod steps;

use std::time::Duration;

use onceward::{Builder, Store};

/// Opens a new, empty store with these settings.
pub type Open<'a> = &'a dyn Fn(Builder) -> Store;

const SHORT: Duration = Duration::from_millis(300);
const LONG: Duration = Duration::from_secs(60);

fn outlast_short() {
    std::thread::sleep(SHORT + Duration::from_millis(100));
}

/// Defines one test for each case. Attributes before the opener, such as `#[ignore]`, go on each.
#[macro_export]
macro_rules! conformance_tests {
    ($(#[$attribute:meta])* $open:path) => {
        $crate::conformance_tests!(@each [$(#[$attribute])*] $open;
            claims::results_replay,
            claims::a_mismatch_is_reported_in_every_state,
            claims::racing_threads_get_one_owner,
            claims::a_release_after_a_crash_stays_recovered,
            claims::progress_survives_a_release,
            claims::an_owner_past_its_lease_is_refused,
            claims::renewals_keep_a_lease,
            claims::an_open_claim_outlives_the_ttl,
            claims::each_state_expires_unswept,
            claims::a_waiter_hears_of_each_ending,
            claims::a_dropped_claim_future_frees_the_key,
            claims::a_dropped_completion_still_lands,
            claims::bad_input_changes_nothing,
            claims::an_oversized_result_is_never_silent,
            batches::each_item_gets_its_own_answer,
            batches::racing_batches_share_no_key,
            batches::batches_never_wait_for_each_other_in_a_circle,
            batches::a_batch_takes_the_options_of_a_claim,
            batches::a_typed_batch_reports_on_each_message,
            batches::a_message_is_held_back_behind_an_unfinished_one_of_its_group,
            batches::an_atomic_call_commits_once_or_is_unsupported,
            recovery::a_step_runs_until_it_has_a_value_and_keeps_its_key,
            recovery::changed_and_repeated_steps_are_refused,
            recovery::reconcilers_share_the_keys_and_finish_them,
            recovery::a_reconciler_backs_off_and_gives_up_once,
            recovery::only_a_finished_key_is_forgotten,
            doubt::a_key_in_doubt_never_expires,
            doubt::whoever_finishes_a_key_keeps_its_claims_ttl,
            doubt::downstream_keys_are_the_same_in_a_store_that_has_lost_the_key,
            doubt::only_a_forgotten_key_gets_other_downstream_keys,
            doubt::a_request_of_another_type_is_neither_replayed_nor_a_mismatch,
            doubt::a_reconciler_takes_only_keys_with_a_stored_request,
            doubt::work_whose_value_cannot_be_stored_runs_once,
            erasure::an_erased_key_stays_used_until_its_ttl_ends,
            erasure::a_key_in_doubt_loses_its_values_and_runs_no_step_again,
            statuses::a_retry_of_an_erased_request_runs_nothing,
            statuses::a_status_that_is_passed_on_leaves_the_key_in_doubt,
            statuses::an_error_while_a_step_is_open_leaves_the_key_in_doubt_with_its_steps,
            statuses::a_key_that_is_turned_away_raises_no_alert_and_ends_no_doubt,
            statuses::a_webhook_runs_again_after_an_error_and_not_after_a_time_out,
            statuses::nobody_stores_a_result_that_the_keys_reader_cannot_replay,
            steps::a_fallback_is_taken_again,
            steps::a_fallback_under_one_name_is_taken_again,
            steps::a_nested_step_does_not_get_the_result_of_its_namesake,
            steps::a_race_that_an_error_won_recovers,
            steps::nested_steps_recover,
            steps::joined_branches_recover_and_a_failed_one_runs_again,
            steps::a_race_has_the_same_winner,
            steps::a_second_call_of_a_running_step_is_refused_before_its_work,
            steps::a_steps_refusal_does_not_finish_a_key_while_another_step_is_open,
            moving::an_imported_fingerprint_matches_only_what_it_matched_before,
            moving::a_second_copy_replaces_the_mark_of_a_key_that_was_used_again,
            moving::a_second_copy_replaces_the_first_copy_of_unfinished_work,
            records::tenants_and_odd_keys_stay_apart,
            records::a_tenant_stops_at_its_quota,
            records::keys_in_doubt_are_counted_until_they_are_settled,
            records::unfinished_work_is_listed_and_resolved,
            records::the_owner_of_a_forgotten_key_has_lost_it,
            records::export_and_import_keep_everything,
            records::an_unknown_fingerprint_matches_any_request,
            records::purge_removes_one_tenant,
            records::close_lets_open_claims_finish
        );
    };
    (@each $attributes:tt $open:path; $($module:ident::$case:ident),*) => {
        $($crate::conformance_tests!(@one $attributes $open, $module, $case);)*
    };
    (@one [$($attribute:tt)*] $open:path, $module:ident, $case:ident) => {
        #[test]
        $($attribute)*
        fn $case() {
            $crate::conformance::$module::$case(&$open);
        }
    };
}
