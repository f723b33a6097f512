//! Fingerprints and stored encodings are frozen: these bytes must never change.

use std::io::Write;

use onceward::Fingerprint;
use onceward_core::json::{NullMembers, canonical};
use onceward_core::{
    Record, Span, State, StoredFingerprint, TenantName, Timestamp, Token, Unfinished, Version,
    codec,
};
use proptest::prelude::*;
use serde_json::Value;

use crate::model::seeded;

#[test]
fn digests_are_sha256_of_the_documented_bytes() {
    assert_eq!(
        Fingerprint::of("abc").to_string(),
        "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    );
    assert_eq!(
        Fingerprint::builder().part("ab").part("c").finish().to_string(),
        "parts:43ee655579de01ca739b3f95c1c2d3f46d353b2c0df818064ea594506cdb2617"
    );
}

#[test]
fn parts_do_not_run_together_and_streams_ignore_chunking() {
    let parts = |parts: &[&str]| {
        parts.iter().fold(Fingerprint::builder(), |builder, part| builder.part(part)).finish()
    };
    assert_ne!(parts(&["ab", "c"]), parts(&["a", "bc"]));
    assert_ne!(parts(&["a"]), parts(&["a", ""]));
    let streamed = |chunks: &[&str]| {
        let mut builder = Fingerprint::builder().part("POST");
        chunks.iter().for_each(|chunk| builder.write_all(chunk.as_bytes()).unwrap());
        builder.part("end").finish()
    };
    assert_eq!(streamed(&["ab", "", "c"]), streamed(&["a", "bc"]));
    assert_ne!(streamed(&["abc"]), streamed(&["abd"]));
}

#[test]
fn a_record_has_golden_bytes() {
    let record = Record {
        extras: None,
        id: TenantName::new("t").unwrap().id(b"k"),
        version: Version { token: Token([1; 16]), step: 2 },
        fingerprint: StoredFingerprint::Bytes([3; 32]),
        attempt: 300,
        created_at: Some(Timestamp::from_micros(1 << 32)),
        written_at: Timestamp::from_micros(1 << 16),
        keep: Span::from_micros(250),
        state: State::Open {
            work: Unfinished::foreign(Token([4; 16]), Some(b"p"[..].into())),
            claimed_at: None,
            lease: Some(Span::from_micros(251)),
        },
    };
    let head = [
        &[4, 0, 1, b't', b'k', 16][..],
        &[1; 16],
        &[2, 1, 32],
        &[3; 32],
        &[251, 44, 1],
        &[1, 253, 0, 0, 0, 0, 1, 0, 0, 0],
        &[252, 0, 0, 1, 0],
        &[250],
    ]
    .concat();
    let (work, lease) = ([&[16][..], &[4; 16], &[1, 1, b'p']].concat(), [0, 1, 251, 251, 0]);
    let of_format_1 = [&head[..], &[0], &work, &lease].concat();
    let golden = [&head[..], &[5, 0, 0], &work, &[0, 0, 1], &lease].concat();
    assert_eq!(codec::encode(&record), golden);
    for bytes in [of_format_1, golden] {
        assert_eq!(codec::decode::<Record>(&bytes).unwrap(), record);
        assert!((0..bytes.len()).all(|length| codec::decode::<Record>(&bytes[..length]).is_err()));
    }
}

fn same(a: &str, b: &str) -> bool {
    canonical(a.as_bytes(), NullMembers::Keep).unwrap()
        == canonical(b.as_bytes(), NullMembers::Keep).unwrap()
}

#[test]
fn canonical_json_ignores_spelling_and_nothing_else() {
    assert!(same(
        r#"{"a":1,"b":[true,null]}"#,
        " {\r\n\"b\" : [ true , null ] ,\t\"\\u0061\" : 1.0 } "
    ));
    assert!(same("[100, 0, 0.25, 1e16]", "[1e2, -0.0, 25E-2, 1e+16]"));
    for (a, b) in [
        ("9007199254740992", "9007199254740993"),
        ("0.10000000000000000001", "0.1"),
        ("1", "-1"),
        ("1", "\"1\""),
        ("[1,2]", "[2,1]"),
        ("[1,2]", "[12]"),
        ("[[1],2]", "[[1,2]]"),
        (r#"{"a":null}"#, "{}"),
        (r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#),
        (r#"["a","b"]"#, r#"["a\",\"b"]"#),
    ] {
        assert!(!same(a, b), "{a} {b}");
    }
    for refused in
        ["", "{", "[1,]", "1 2", "1e99999999999999999999", &("[".repeat(129) + &"]".repeat(129))]
    {
        assert_eq!(canonical(refused.as_bytes(), NullMembers::Keep), None, "{refused}");
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-3..30i64).prop_map(Value::from),
        "[a\"\\\\é]{0,2}".prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map("[ab]{0,2}", inner, 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn canonical_forms_are_equal_exactly_when_values_are(a in any_json(), b in any_json()) {
        let pretty = serde_json::to_string_pretty(&a).unwrap();
        prop_assert!(same(&a.to_string(), &pretty));
        prop_assert_eq!(same(&pretty, &b.to_string()), a == b);
    }
}
