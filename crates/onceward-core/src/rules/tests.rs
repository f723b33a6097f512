use super::*;
use crate::{TenantName, TokenMint};

const KEEP: Span = Span::from_micros(1000);
const LEASE: Span = Span::from_micros(10);
const TTL: Span = Span::from_micros(77);

fn at(micros: u64) -> Timestamp {
    Timestamp::from_micros(micros)
}

fn token(open_id: u64) -> Token {
    TokenMint::new(open_id).mint()
}

fn request() -> Request {
    let id = TenantName::new("shop").unwrap().id(b"key");
    Request {
        id,
        fingerprint: Fingerprint::of("pay"),
        lease: Some(LEASE),
        keep_abandoned: KEEP,
        extras: None,
    }
}

/// A first attempt, written at 100, whose lease ends at 110.
fn open() -> Record {
    Record { written_at: at(100), ..claim(&request(), token(1), None).1 }
}

fn after(record: &Record, action: Action) -> Option<Record> {
    let written = act(record, record.version.next(), action).record().cloned();
    written.map(|record| Record { written_at: at(105), ..record })
}

fn blob(text: &str) -> Blob {
    text.as_bytes().into()
}

#[test]
fn each_state_has_its_verdict_and_another_request_is_always_a_mismatch() {
    for (record, now, verdict) in [
        (open(), 109, Verdict::Busy),
        (open(), 110, Verdict::Abandoned),
        (after(&open(), Action::Abandon).unwrap(), 105, Verdict::Abandoned),
        (after(&open(), Action::Complete(blob("yes"), TTL)).unwrap(), 105, Verdict::Completed),
        (after(&open(), Action::Fail(blob("no"), TTL)).unwrap(), 105, Verdict::Failed),
    ] {
        assert_eq!(judge(&record, at(now), Fingerprint::of("pay"), || None), verdict);
        assert_eq!(judge(&record, at(now), Fingerprint::of("other"), || None), Verdict::Mismatch);
    }
}

#[test]
fn a_format_1_fingerprint_matches_only_a_record_that_may_be_of_format_1() {
    let old = Record { version: Version::first(token(1).as_format_1()), ..open() };
    let verdict = |record, format_1| {
        judge(record, at(100), Fingerprint::of("new"), || Some(Fingerprint::of(format_1)))
    };
    assert_eq!(verdict(&old, "pay"), Verdict::Busy);
    assert_eq!(verdict(&old, "other"), Verdict::Mismatch);
    assert_eq!(verdict(&open(), "pay"), Verdict::Mismatch);
}

#[test]
fn a_takeover_inherits_the_work_and_is_never_kept_for_less_time() {
    let earlier = after(&open(), Action::Continue(None, Some(blob("half")))).unwrap();
    for (asked, kept) in [(TTL, KEEP), (Span::MAX, Span::MAX)] {
        let request = Request { keep_abandoned: asked, ..request() };
        let (expect, record) = claim(&request, token(2), Some(&earlier));
        assert_eq!(expect, Expect::Version(earlier.version));
        assert_eq!((record.attempt, record.created(), record.keep), (2, at(100), kept));
        assert_eq!(record.unfinished(), earlier.unfinished());
    }
    assert_eq!(claim(&request(), token(2), None).0, Expect::Vacant);
}

#[test]
fn a_release_forgets_the_key_only_if_no_attempt_can_have_had_an_effect() {
    assert_eq!(after(&open(), Action::Release), None);
    let with_progress = after(&open(), Action::Continue(None, Some(blob("half")))).unwrap();
    for record in [with_progress, Record { attempt: 2, ..open() }] {
        let released = after(&record, Action::Release).unwrap();
        assert_eq!(released.state, State::Abandoned(record.unfinished().unwrap().clone()));
        assert_eq!(released.keep, KEEP);
    }
}

#[test]
fn a_renewal_keeps_the_progress_and_the_time_of_the_claim() {
    let saved = after(&open(), Action::Continue(Some(LEASE), Some(blob("half")))).unwrap();
    let renewed = after(&saved, Action::Continue(Some(TTL), None)).unwrap();
    assert_eq!((renewed.progress(), renewed.claimed()), (Some(&b"half"[..]), Some(at(100))));
    assert_eq!((renewed.held_until(), renewed.version.step), (at(105) + TTL, 2));
}

#[test]
fn a_result_is_kept_for_its_ttl_from_its_completion() {
    let completed = after(&open(), Action::Complete(blob("yes"), TTL)).unwrap();
    assert_eq!((completed.created(), completed.expires_at()), (at(100), at(105) + TTL));
}

#[test]
fn a_claim_lapses_when_its_lease_ended_or_its_owner_was_found_gone() {
    for (now, since) in [(105, 105), (500, 110)] {
        let lapsed = lapse(&open(), at(now)).unwrap();
        assert_eq!((lapsed.created(), lapsed.expires_at()), (at(100), at(since) + KEEP));
        assert!(lapsed.version.step > open().version.step && !lapsed.is_open());
        assert_eq!(lapse(&lapsed, at(now)), None);
    }
}

#[test]
fn only_a_result_ends_the_stored_request_and_the_report_and_the_label_stays() {
    let labelled = Extras { label: Some("order".into()), ..Extras::default() };
    for extras in [
        Extras { request: Some(blob("pay")), ..labelled.clone() },
        Extras { is_reported: true, ..labelled.clone() },
    ] {
        let record = Record { extras: Some(extras.clone().into()), ..open() };
        for (action, expected) in [
            (Action::Complete(blob("yes"), TTL), &labelled),
            (Action::Fail(blob("no"), TTL), &labelled),
            (Action::Abandon, &extras),
            (Action::Continue(None, None), &extras),
        ] {
            assert_eq!(after(&record, action).unwrap().extras.as_deref(), Some(expected));
        }
    }
}
