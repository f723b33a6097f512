//! Calls among other tasks: they yield, and an in-memory store works under a paused clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use onceward::{Atomic, Error, Outcome, Store};
use onceward_testkit::{claimed, fingerprint};

use crate::support::*;

/// The runtime has one thread, so another task runs only if `call` yields.
async fn assert_yields(what: &str, call: impl AsyncFn(u32)) {
    let has_run = Arc::new(AtomicBool::new(false));
    let flag = has_run.clone();
    tokio::spawn(async move { flag.store(true, SeqCst) });
    for round in 0..4 {
        call(round).await;
    }
    assert!(has_run.load(SeqCst), "{what} never yielded");
}

#[tokio::test]
async fn a_task_whose_calls_never_wait_lets_others_run() {
    for store in [embedded(Store::builder()), in_memory(Store::builder())] {
        let tenant = store.tenant("shop").unwrap();
        complete(&tenant, "done", "1");
        let (claim, run) = (
            |key: &str| tenant.claim(key, fingerprint()),
            || tenant.run("ran", &1, async |_| Ok(2)),
        );
        run().await.unwrap();
        assert_yields("a replay", async |_| drop(claim("done").await.unwrap())).await;
        assert_yields("a refused key", async |_| drop(claim("").await.unwrap_err())).await;
        assert_yields("a read", async |_| drop(tenant.get("done").await.unwrap())).await;
        assert_yields("run", async |_| assert!(run().await.unwrap().replayed)).await;
        let batch = || tenant.claim_many([("done", fingerprint())]);
        assert_yields("a batch", async |_| drop(batch().await.unwrap())).await;
        let atomic = || claim("done").atomically(|_| Ok::<_, Error>(""));
        assert_yields("atomically", async |_| drop(atomic().await.unwrap())).await;
        let request = async |round: u32| {
            claimed(claim(&round.to_string()).await).complete("").await.unwrap();
        };
        assert_yields("a new key", request).await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_of_an_in_memory_store_loses_to_a_time_out_on_a_paused_clock() {
    let calls = async {
        let store = Store::in_memory()?;
        let tenant = store.tenant("shop")?;
        // Enough to fill the journal, so that some calls need a checkpoint and replays the archive.
        for round in [true, false] {
            for key in 0..30u8 {
                match tenant.claim([key], fingerprint()).await? {
                    Outcome::Claimed(claim) if round => claim.complete(vec![key; 1 << 20]).await?,
                    other => assert!(!round && matches!(other, Outcome::Completed(_))),
                }
            }
        }
        let claims = tenant.claim_many(["a", "b"].map(|key| (key, fingerprint()))).await?;
        tenant.complete_many(claims.into_iter().map(|it| (claimed(it), ""))).await?;
        let put =
            tenant.claim("put", fingerprint()).atomically(|tx| tx.put("t", "k", "v").map(|()| ""));
        assert!(matches!(put.await?, Atomic::Committed(_)));
        claimed(tenant.claim("with", fingerprint()).await)
            .complete_with(|_| Ok::<_, Error>(""))
            .await?;
        assert!(tenant.table("t").get("k").await?.is_some());

        let slow = async |attempt: onceward::Attempt| {
            tokio::time::sleep(Duration::from_secs(1)).await;
            attempt.step("charge", async |_| Ok(1)).await
        };
        let run = || tenant.run("order", &1, slow).wait(HOUR).into_future();
        let (first, duplicate) = tokio::join!(run(), run());
        assert!(!first.unwrap().replayed && duplicate.unwrap().replayed);

        drop(tenant.claim("dropped", fingerprint()).await?);
        assert_eq!(store.unfinished(HOUR, None).await?.records.len(), 1);
        assert!(tenant.forget("a").await? && store.stats().await?.usage.keys == 36);
        store.sweep().await?;
        assert_eq!(store.backup(scratch().path().join("backup")).await?, 36);
        assert_eq!(tenant.purge().await?.records, 36);
        store.close().await
    };
    tokio::time::timeout(Duration::from_secs(30), calls).await.unwrap().unwrap();
}
