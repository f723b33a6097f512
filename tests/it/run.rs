use std::collections::HashMap;
use std::time::Duration;

use onceward::{Attempt, ErrorKind, Failure, Fingerprint, RunError, Status, Store, Tenant};
use serde::Serialize;

fn tenant() -> Tenant {
    Store::builder().max_result_bytes(100).in_memory().unwrap().tenant("shop").unwrap()
}

async fn must_not_run(_: Attempt) -> Result<u32, Failure> {
    panic!("the handler ran again")
}

#[tokio::test]
async fn a_value_is_stored_and_replayed_also_from_a_spawned_task() {
    let tenant = tenant();
    let spawned = tenant.clone();
    let first = tokio::spawn(async move {
        let borrowed = String::from("four");
        spawned.run("key", &borrowed, |_| async { Ok(borrowed.len()) }).await
    });
    let first = first.await.unwrap().unwrap();
    let second = tenant.run("key", "four", must_not_run).await.unwrap();
    assert_eq!((first.value, first.replayed, second.value, second.replayed), (4, false, 4, true));
}

#[test]
fn a_refusal_is_replayed() {
    let tenant = tenant();
    let refusals = [
        tenant.run("key", &1, |_| async { Err(Failure::refuse("declined")) }).blocking(),
        tenant.run("key", &1, must_not_run).blocking(),
    ];
    for (replayed, refusal) in [false, true].into_iter().zip(refusals) {
        let Err(RunError::Refused(refusal)) = refusal else { panic!("{refusal:?}") };
        assert_eq!(
            (refusal.reason::<String>().unwrap().as_str(), refusal.replayed()),
            ("declined", replayed)
        );
    }
}

#[test]
fn nothing_happened_frees_the_key() {
    let tenant = tenant();
    let first = tenant
        .run("key", &1, |_| async { Err::<u32, _>(Failure::nothing_happened("no connection")) })
        .blocking();
    assert!(matches!(first, Err(RunError::NothingHappened(_))));
    assert_eq!(
        tenant
            .run("key", &2, |attempt| async move { Ok(attempt.number()) })
            .blocking()
            .unwrap()
            .value,
        1
    );
}

#[test]
fn the_question_mark_leaves_the_key_in_doubt_until_a_caller_resumes() {
    let (tenant, mut downstream_key) = (tenant(), String::new());
    let first = tenant.run("key", &1, |attempt| {
        downstream_key = attempt.downstream_key();
        async move {
            attempt.save_progress("charged").blocking()?;
            Ok("x".parse::<u32>()?)
        }
    });
    assert!(matches!(first.blocking(), Err(RunError::Unknown(_))));
    for _ in 0..2 {
        let retry = tenant.run("key", &1, must_not_run).blocking();
        assert!(
            matches!(retry, Err(RunError::InDoubt(record)) if record.attempt() == 1 && record.progress() == Some(b"charged"))
        );
    }
    let resumed = tenant.run("key", &1, |attempt| async move {
        assert_eq!(
            (attempt.progress(), attempt.downstream_key()),
            (Some(&b"charged"[..]), downstream_key)
        );
        assert!(attempt.abandoned_at().is_some());
        Ok(attempt.number())
    });
    assert_eq!(resumed.resume().blocking().unwrap().value, 2);
}

#[tokio::test]
async fn cancelling_the_handler_leaves_the_key_in_doubt_and_disarms_its_attempt() {
    let (tenant, (keep, kept)) = (tenant(), tokio::sync::oneshot::channel());
    let hung = tenant.run("key", &1, |attempt| async {
        keep.send(attempt).unwrap();
        std::future::pending::<Result<u32, Failure>>().await
    });
    let attempt = tokio::select! { _ = hung.into_future() => unreachable!(), attempt = kept => attempt.unwrap() };
    assert!(matches!(tenant.run("key", &1, must_not_run).await, Err(RunError::InDoubt(_))));
    assert_eq!(attempt.save_progress("late").await.unwrap_err().kind(), ErrorKind::ClaimLost);
}

#[test]
fn a_value_that_cannot_be_stored_reaches_the_caller() {
    let tenant = tenant();
    let ran = tenant.run("key", &1, |_| async { Ok("x".repeat(200)) }).blocking();
    assert!(
        matches!(ran, Err(RunError::NotStored { value, error, .. }) if value.len() == 200 && error.kind() == ErrorKind::TooLarge)
    );
    assert_eq!(tenant.get("key").blocking().unwrap().unwrap().status(), Status::Completed);
}

#[test]
fn a_result_that_no_longer_decodes_is_an_error_that_does_not_quote_it() {
    let tenant = tenant();
    tenant.run("key", &1, |_| async { Ok("secret".to_owned()) }).blocking().unwrap();
    let Err(RunError::Store(error)) = tenant.run("key", &1, must_not_run).resume().blocking()
    else {
        panic!()
    };
    assert!(
        error.kind() == ErrorKind::Encoding && !error.to_string().contains("secret"),
        "{error}"
    );
}

fn fingerprint_of(request: &impl Serialize, operation: &str) -> Fingerprint {
    let tenant = tenant();
    tenant
        .run("key", request, |_| async { Ok(()) })
        .operation(operation)
        .wait(Duration::ZERO)
        .blocking()
        .unwrap();
    tenant.get("key").blocking().unwrap().unwrap().fingerprint().unwrap()
}

#[test]
fn the_request_encoding_is_frozen() {
    #[derive(Serialize)]
    struct Deployed {
        to: &'static str,
        note: Option<String>,
        amount: u128,
    }
    let golden = "parts:692ba93b3c7e2e1c88a73df80474bc60037bd512255eba0b12bd9619d5045b03";
    assert_eq!(
        fingerprint_of(&Deployed { to: "bob", note: None, amount: 1200 }, "pay").to_string(),
        golden
    );
    assert_eq!(
        fingerprint_of(&serde_json::json!({"amount": 1200, "to": "bob"}), "pay").to_string(),
        golden
    );
}

#[test]
fn fingerprints_tell_apart_exactly_what_differs() {
    let map = || (0..50).map(|number| (number, number)).collect::<HashMap<u32, u32>>();
    assert_eq!(fingerprint_of(&map(), ""), fingerprint_of(&map(), ""));
    assert_ne!(fingerprint_of(&u128::MAX, ""), fingerprint_of(&(u128::MAX - 1), ""));
    assert_ne!(fingerprint_of(&[None, Some(1)], ""), fingerprint_of(&[Some(1)], ""));
    assert_ne!(fingerprint_of(&1, "charge"), fingerprint_of(&1, "refund"));

    let tenant = tenant();
    let overridden = |request: u32| {
        tenant
            .run("key", &request, |_| async { Ok(()) })
            .fingerprint(Fingerprint::of("same"))
            .blocking()
    };
    assert!(!overridden(1).unwrap().replayed && overridden(2).unwrap().replayed);
    assert!(matches!(tenant.run("key", &1, must_not_run).blocking(), Err(RunError::Mismatch(_))));
}
