//! Unchanged code recovers, and takes the same path through its steps.
#![allow(missing_docs)]

use std::cell::RefCell;
use std::future::pending;
use std::pin::pin;

use futures_lite::future::{or, try_zip, yield_now, zip};
use onceward::{Attempt, Failure, RunError, Status, Store, Tenant};

use super::Open;

/// Runs handlers under one key, and notes each step whose work runs.
struct Order {
    tenant: Tenant,
    worked: RefCell<Vec<&'static str>>,
}

#[derive(Clone, Copy)]
enum Work {
    Succeeds,
    /// These three succeed from the second attempt on.
    IsRefused,
    Fails,
    Hangs,
}
use Work::*;

impl Order {
    fn new(open: Open<'_>) -> Self {
        Self { tenant: open(Store::builder()).tenant("shop").unwrap(), worked: RefCell::default() }
    }

    async fn step(
        &self,
        attempt: &Attempt,
        name: &'static str,
        work: Work,
    ) -> Result<String, Failure> {
        let work = async |_| {
            self.worked.borrow_mut().push(name);
            match if attempt.number() == 1 { work } else { Succeeds } {
                Succeeds => Ok(name.to_owned()),
                IsRefused => Err(Failure::refuse("declined")),
                Fails => Err("the gateway hung up".into()),
                Hangs => pending().await,
            }
        };
        attempt.step(name, work).await
    }

    /// The first attempt must fail. Returns the second's value, and the steps whose work it ran.
    fn recover(
        &self,
        key: &str,
        handler: impl AsyncFn(Attempt) -> Result<String, Failure>,
    ) -> (String, Vec<&'static str>) {
        let run = || self.tenant.run(key, &(), |attempt| handler(attempt)).resume().blocking();
        assert!(matches!(run(), Err(RunError::Unknown(_))));
        self.worked.take();
        (run().unwrap().value, self.worked.take())
    }
}

pub fn a_fallback_is_taken_again(open: Open<'_>) {
    let order = Order::new(open);
    for (key, card, tries, pause_ms) in [
        ("refused", IsRefused, 1, 0),
        ("failed", Fails, 1, 0),
        ("retried", Fails, 3, 0),
        ("slow", Fails, 1, 5),
    ] {
        let pay = async |attempt: Attempt| {
            for _ in 0..tries {
                if let Ok(paid) = order.step(&attempt, "card", card).await {
                    return Ok(paid);
                }
            }
            std::thread::sleep(std::time::Duration::from_millis(pause_ms));
            order.step(&attempt, "wallet", Fails).await
        };
        assert_eq!(order.recover(key, pay), ("wallet".into(), vec!["wallet"]), "{key}");
    }
}

pub fn a_fallback_under_one_name_is_taken_again(open: Open<'_>) {
    let order = Order::new(open);
    let pay = async |attempt: Attempt| {
        let card = attempt.step("charge", async |_| match attempt.number() {
            1 => Err(Failure::nothing_happened("the gateway is closed")),
            _ => Ok("card".to_owned()),
        });
        match card.await {
            Ok(paid) => Ok(paid),
            Err(_) => order.step(&attempt, "charge", Fails).await,
        }
    };
    assert_eq!(order.recover("key", pay), ("charge".into(), vec!["charge"]));
}

pub fn a_nested_step_does_not_get_the_result_of_its_namesake(open: Open<'_>) {
    let order = Order::new(open);
    let pay = async |attempt: Attempt| {
        let by = async |method, work| {
            attempt.step(method, async |_| order.step(&attempt, "authorize", work).await).await
        };
        match by("card", IsRefused).await {
            Ok(_) => Ok("card".into()),
            Err(_) => by("wallet", Fails).await,
        }
    };
    assert_eq!(order.recover("key", pay), ("authorize".into(), vec!["authorize"]));
}

pub fn a_race_that_an_error_won_recovers(open: Open<'_>) {
    let order = Order::new(open);
    let handler = async |attempt: Attempt| {
        let card_has_failed = std::cell::Cell::new(false);
        let mut wallet = pin!(attempt.step("wallet", async |_| {
            while !card_has_failed.get() {
                yield_now().await;
            }
            Ok(())
        }));
        let card = async { Some(order.step(&attempt, "card", Fails).await) };
        let first = or(card, async { (&mut wallet).await.ok().and(None) }).await;
        card_has_failed.set(true);
        match first {
            Some(_) => wallet.await?,
            None => return order.step(&attempt, "cancel the card", Succeeds).await,
        }
        order.step(&attempt, "note", Fails).await
    };
    let run = || order.tenant.run("key", &(), &handler).resume().blocking();
    assert_eq!((0..3).find_map(|_| run().ok()).unwrap().value, "note");
    assert_eq!(order.worked.take(), ["card", "note", "note"]);
}

pub fn nested_steps_recover(open: Open<'_>) {
    let order = Order::new(open);
    for (key, inner, last, expected) in [
        ("inside", Fails, Succeeds, vec!["second", "last"]),
        ("after", Succeeds, Fails, vec!["last"]),
    ] {
        let handler = async |attempt: Attempt| {
            let outer = attempt.step("outer", async |_| {
                order.step(&attempt, "first", Succeeds).await?;
                order.step(&attempt, "second", inner).await
            });
            Ok(outer.await? + &order.step(&attempt, "last", last).await?)
        };
        assert_eq!(order.recover(key, handler), ("secondlast".into(), expected));
    }
}

pub fn joined_branches_recover_and_a_failed_one_runs_again(open: Open<'_>) {
    let order = Order::new(open);
    for (key, first, last, expected) in [
        ("in a branch", Fails, Succeeds, vec!["a 1", "a 2", "last"]),
        ("after", Succeeds, Fails, vec!["last"]),
    ] {
        let handler = async |attempt: Attempt| {
            let branch = async |one, work, two| {
                order.step(&attempt, one, work).await?;
                order.step(&attempt, two, Succeeds).await
            };
            let (a, b) = zip(branch("a 1", first, "a 2"), branch("b 1", Succeeds, "b 2")).await;
            Ok(a? + &b? + &order.step(&attempt, "last", last).await?)
        };
        assert_eq!(order.recover(key, handler), ("a 2b 2last".into(), expected));
    }
}

pub fn a_race_has_the_same_winner(open: Open<'_>) {
    let order = Order::new(open);
    let handler = async |attempt: Attempt| {
        // The loser is polled first, and would succeed at once in the second attempt.
        let (slow, quick) =
            (order.step(&attempt, "slow", Hangs), order.step(&attempt, "quick", Succeeds));
        let winner = or(slow, quick).await?;
        yield_now().await;
        Ok(winner + &order.step(&attempt, "last", Fails).await?)
    };
    assert_eq!(order.recover("key", handler), ("quicklast".into(), vec!["last"]));
}

pub fn a_second_call_of_a_running_step_is_refused_before_its_work(open: Open<'_>) {
    let order = Order::new(open);
    let handler = async |attempt: Attempt| {
        let charge = || {
            attempt.step("charge", async |_| {
                order.worked.borrow_mut().push("charge");
                yield_now().await;
                Ok(())
            })
        };
        let (first, second) = zip(charge(), charge()).await;
        first.map(|()| second.unwrap_err().to_string())
    };
    let refusal = order.tenant.run("key", &(), handler).blocking().unwrap().value;
    assert!(refusal.contains("called twice"), "{refusal}");
    assert_eq!(order.worked.take(), ["charge"]);
}

pub fn a_steps_refusal_does_not_finish_a_key_while_another_step_is_open(open: Open<'_>) {
    let order = Order::new(open);
    for (key, other, expected) in
        [("open", Hangs, Status::Abandoned), ("alone", Succeeds, Status::Failed)]
    {
        let handler = async |attempt: Attempt| {
            let (one, two) =
                (order.step(&attempt, "one", other), order.step(&attempt, "two", IsRefused));
            match other {
                Hangs => try_zip(one, two).await,
                _ => Ok((one.await?, two.await?)),
            }
        };
        order.tenant.run(key, &(), handler).blocking().unwrap_err();
        assert_eq!(order.tenant.get(key).blocking().unwrap().unwrap().status(), expected);
    }
}
