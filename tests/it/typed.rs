//! Typed requests and results, over serde's whole data model.

use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet};
use std::fmt::Debug;
use std::time::Duration;

use onceward::{Attempt, ErrorKind, Failure, Fingerprint, RunError, Store, Tenant, Work};
use onceward_testkit::claimed;
use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::model::seeded;

/// A key that no other test has used, in a store that all share.
fn new_key() -> (Tenant, String) {
    static STORE: std::sync::LazyLock<Store> =
        std::sync::LazyLock::new(|| Store::in_memory().unwrap());
    (STORE.tenant("shop").unwrap(), fastrand::u128(..).to_string())
}

async fn must_not_run<T>(_: Attempt) -> Result<T, Failure> {
    panic!("the handler ran again")
}

/// Whether the value replays. If it does not, the first call must have said so.
fn replays<T: Serialize + DeserializeOwned + Debug>(value: T) -> bool {
    let ((tenant, key), shown) = (new_key(), format!("{value:?}"));
    let first = tenant.run(&key, &(), async |_| Ok(value)).blocking();
    match (first, tenant.run(&key, &(), must_not_run::<T>).resume().blocking()) {
        (Ok(_), Ok(replay)) => {
            assert_eq!(format!("{:?}", replay.value), shown);
            true
        }
        (Err(RunError::NotStored { value, error, .. }), Err(RunError::Store(later))) => {
            assert_eq!(format!("{value:?}"), shown);
            assert_eq!([error.kind(), later.kind()], [ErrorKind::Encoding; 2]);
            false
        }
        other => panic!("{shown}: {other:?}"),
    }
}

/// Whether a retry with `retry` is taken for `first`.
fn same_request(first: &impl Serialize, retry: &impl Serialize) -> bool {
    let (tenant, key) = new_key();
    tenant.run(&key, first, async |_| Ok(())).blocking().unwrap();
    match tenant.run(&key, retry, must_not_run::<()>).blocking() {
        Ok(_) => true,
        Err(RunError::Mismatch(_)) => false,
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn computed_floats_replay_to_the_last_bit() {
    assert!((0..200).all(|count| replays(f64::from(count) * 19.99 * 1.0825)));
    assert!(replays((-0.0, f64::MIN_POSITIVE, f32::MAX, 7.038531e-26f32)));
}

#[test]
fn a_value_that_would_replay_as_another_is_reported_and_never_computed_again() {
    #[derive(Debug, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Amount {
        Cents(u32),
        Points(u64),
    }
    assert!(!replays(Some(f64::INFINITY)));
    assert!(!replays(Some(None::<u8>)));
    assert!(!replays(Some(serde_json::Value::Null)));
    assert!(!replays(f64::NAN));
    assert!(!replays(Amount::Points(5)));
    assert!(!replays(BTreeMap::from([((1, 2), 3)])));
    assert!(!replays((0..200).fold(json!(1), |inner, _| json!([inner]))));
    assert!(replays(Amount::Cents(5)) && replays(Some(Some(1))) && replays(json!({"a": null})));
}

#[test]
fn a_result_may_hold_collections_without_an_order() {
    let value = ((0..50).collect::<HashSet<u8>>(), (0..50).zip(0..).collect::<HashMap<u8, u8>>());
    let (tenant, key) = new_key();
    let first = tenant.run(&key, &(), async |_| Ok(value.clone())).blocking().unwrap().value;
    assert_eq!(first, tenant.run(&key, &(), must_not_run).blocking().unwrap().value);
}

#[test]
fn equal_collections_without_an_order_are_the_same_request() {
    let set = |size| Box::new((0..size).collect::<HashSet<u8>>());
    assert!(same_request(&("tags", set(50)), &("tags", set(50))));
    assert!(!same_request(&set(50), &set(51)));
    let heap = |items: [u8; 3]| items.into_iter().collect::<BinaryHeap<_>>();
    assert!(same_request(&heap([3, 1, 2]), &heap([3, 2, 1])));
    assert!(!same_request(&vec![set(1), set(2)], &vec![set(2), set(1)]));
}

#[test]
fn requests_that_json_would_blur_are_told_apart() {
    #[derive(Serialize)]
    enum Order {
        Pay(Option<u8>),
        Refund(Option<u8>),
    }
    #[derive(Serialize)]
    struct Patch {
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<Option<u8>>,
    }
    fn differ<T: Serialize>(one: T, other: T) -> bool {
        !same_request(&one, &other) && !same_request(&other, &one) && same_request(&one, &one)
    }
    assert!(differ(Order::Pay(None), Order::Refund(None)));
    assert!(differ(Patch { note: Some(None) }, Patch { note: None }));
    assert!(differ(json!({"note": null}), json!({})));
    assert!(differ(BTreeMap::from([("a", None::<u8>)]), BTreeMap::from([("b", None)])));
    assert!(differ(f64::INFINITY, f64::NEG_INFINITY) && differ(Some(f64::NAN), None));
}

#[test]
fn a_new_optional_field_is_the_same_request_even_when_flattened() {
    #[derive(Serialize)]
    struct Extra {
        note: Option<u8>,
    }
    #[derive(Serialize)]
    struct Order {
        amount: u8,
        coupon: Option<u8>,
        #[serde(flatten)]
        extra: Extra,
    }
    let deployed = Order { amount: 1, coupon: None, extra: Extra { note: None } };
    assert!(same_request(&json!({"amount": 1}), &deployed));
}

#[test]
fn a_record_with_a_format_1_fingerprint_still_replays_whoever_finished_it() {
    let old = Fingerprint::builder().part("onceward.run.1").part("").part("{}").finish();
    let (elsewhere, store) = (new_key().0, Store::in_memory().unwrap());
    let keys @ [finished, reconciled] = &[new_key().1, new_key().1];
    claimed(elsewhere.claim(finished, old).blocking()).complete("7").blocking().unwrap();
    drop(elsewhere.claim(reconciled, old).store_request("{}").blocking());
    for key in keys {
        store
            .import(elsewhere.get(key).blocking().unwrap().map(crate::support::as_format_1))
            .blocking()
            .unwrap();
    }
    let work = store.reconciler().backoff(Duration::ZERO, Duration::ZERO).next_blocking();
    let Ok(Work::Finish(claim)) = work else { panic!("{work:?}") };
    claim.complete("7").blocking().unwrap();
    for key in keys {
        let retry = store.tenant("shop").unwrap().run(key, &json!({"a": null}), must_not_run::<u8>);
        assert_eq!(retry.blocking().unwrap().value, 7);
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Unit;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Newtype(Option<Box<Any>>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Pair(Box<Any>, Option<u8>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Fields {
    first: Option<Option<Box<Any>>>,
    second: (),
}

/// Has a variant for each of serde's 29 types.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Any {
    Bool(bool),
    Signed(i8, i16, i32, i64, i128),
    Unsigned(u8, u16, u32, u64, u128),
    F32(Option<f32>),
    F64(Option<f64>),
    Char(char),
    Text(String),
    Bytes(std::ffi::CString),
    Unit(Option<()>),
    UnitStruct(Option<Unit>),
    UnitVariant,
    Newtype(Option<Newtype>),
    List(Vec<Option<Any>>),
    Tuple((Box<Any>, bool)),
    TupleStruct(Pair),
    Map(BTreeMap<String, Option<Any>>),
    NumberMap(BTreeMap<i8, Any>),
    Struct(Fields),
    StructVariant { only: Option<Box<Any>> },
}

/// With few values for each type, so that equal and nearly equal pairs are common.
fn few_values() -> impl Strategy<Value = Any> {
    let float =
        || prop::sample::select(&[0.1, 1e300, f64::INFINITY, f64::NEG_INFINITY, f64::NAN][..]);
    values(prop_oneof![
        prop::option::of(float()).prop_map(Any::F64),
        prop::option::of(float().prop_map(|float| float as f32)).prop_map(Any::F32),
        any::<Option<()>>().prop_map(Any::Unit),
        prop::option::of(Just(Unit)).prop_map(Any::UnitStruct),
        Just(Any::UnitVariant),
    ])
}

fn all_values() -> impl Strategy<Value = Any> {
    values(prop_oneof![
        any::<bool>().prop_map(Any::Bool),
        any::<(i8, i16, i32, i64, i128)>().prop_map(|(a, b, c, d, e)| Any::Signed(a, b, c, d, e)),
        any::<(u8, u16, u32, u64, u128)>().prop_map(|(a, b, c, d, e)| Any::Unsigned(a, b, c, d, e)),
        any::<u32>().prop_map(|bits| Any::F32(Some(f32::from_bits(bits)))),
        any::<u64>().prop_map(|bits| Any::F64(Some(f64::from_bits(bits)))),
        any::<char>().prop_map(Any::Char),
        any::<String>().prop_map(Any::Text),
        any::<std::ffi::CString>().prop_map(Any::Bytes),
        few_values(),
    ])
}

fn values(leaves: impl Strategy<Value = Any> + 'static) -> impl Strategy<Value = Any> {
    use prop::collection::{btree_map, vec};
    use prop::option::of;
    leaves.prop_recursive(3, 8, 2, |inner| {
        let boxed = || inner.clone().prop_map(Box::new);
        prop_oneof![
            of(of(boxed()).prop_map(Newtype)).prop_map(Any::Newtype),
            vec(of(inner.clone()), 0..3).prop_map(Any::List),
            (boxed(), any::<bool>()).prop_map(Any::Tuple),
            (boxed(), of(0..2u8)).prop_map(|(a, b)| Any::TupleStruct(Pair(a, b))),
            btree_map("[ab]", of(inner.clone()), 0..3).prop_map(Any::Map),
            btree_map(-1..1i8, inner.clone(), 0..2).prop_map(Any::NumberMap),
            of(of(boxed())).prop_map(|first| Any::Struct(Fields { first, second: () })),
            of(boxed()).prop_map(|only| Any::StructVariant { only }),
        ]
    })
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_result_replays_equal_or_the_first_call_says_that_it_cannot(value in all_values()) {
        let shown = format!("{value:?}");
        let is_plain = !["Some(None)", "Some(())", "Some(Unit)", "(Newtype(None))", "inf", "NaN"]
            .iter()
            .any(|lossy| shown.contains(lossy));
        prop_assert!(replays(value) || !is_plain);
    }

    #[test]
    fn a_request_matches_itself(request in all_values()) {
        prop_assert!(same_request(&request, &request.clone()));
    }

    #[test]
    fn requests_match_exactly_when_they_are_equal(one in few_values(), other in few_values()) {
        prop_assert_eq!(same_request(&one, &other), format!("{one:?}") == format!("{other:?}"));
    }
}
