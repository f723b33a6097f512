use super::*;
use crate::Expect;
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
        format_1_fingerprint: None,
        fingerprint: Fingerprint::of("pay"),
        lease: Some(LEASE),
        ttl: TTL,
        keep_abandoned: KEEP,
        downstream: Downstream::Derived,
        takeover: Takeover::Never,
        extras: None,
    }
}

/// The state machine's condition for a claim, and the record that makes `owner` the owner.
fn claim(request: &Request, owner: Token, replaced: Option<&Record>) -> (Expect, Record) {
    let mut machine = crate::ClaimMachine::new(request.clone(), crate::ResultForm::Raw);
    if let Some(replaced) = replaced {
        machine.reconcile(replaced.clone().into());
    }
    let record = match replaced {
        Some(replaced) => later_claim(request, owner, replaced),
        None => first_claim(request, owner),
    };
    (machine.propose(owner, request.lease), record)
}

fn asking(other: &str) -> Request {
    Request { fingerprint: Fingerprint::of(other), ..request() }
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
        (open(), 110, Verdict::InDoubt),
        (after(&open(), Action::Abandon).unwrap(), 105, Verdict::InDoubt),
        (after(&open(), Action::TurnAway(TTL)).unwrap(), 105, Verdict::InDoubt),
        (after(&open(), Action::Complete(blob("yes"), TTL)).unwrap(), 105, Verdict::Completed),
        (after(&open(), Action::Fail(blob("no"), TTL)).unwrap(), 105, Verdict::Failed),
    ] {
        assert_eq!(judge(&record, at(now), &request()), verdict);
        assert_eq!(judge(&record, at(now), &asking("other")), Verdict::Mismatch);
    }
}

#[test]
fn a_format_1_fingerprint_matches_only_a_record_that_may_be_of_format_1() {
    let old = Record { version: Version::first(token(1).as_format_1()), ..open() };
    let verdict = |record, format_1| {
        let format_1_fingerprint = Some(Fingerprint::of(format_1));
        judge(record, at(100), &Request { format_1_fingerprint, ..asking("new") })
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
        let work = Unfinished { follows_doubt: true, ..earlier.unfinished().unwrap().clone() };
        assert_eq!(record.unfinished(), Some(&work));
    }
    assert_eq!(claim(&request(), token(2), None).0, Expect::Vacant);
}

#[test]
fn a_release_forgets_the_key_only_if_no_attempt_can_have_had_an_effect() {
    assert_eq!(after(&open(), Action::Release), None);
    let with_progress = after(&open(), Action::Continue(None, Some(blob("half")))).unwrap();
    for record in [with_progress, claim(&request(), token(2), Some(&open())).1] {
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
        Extras { reconciled: 1.into(), ..labelled.clone() },
        Extras { downstream_scope: crate::DownstreamScope::of("", "pay"), ..labelled.clone() },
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

#[test]
fn each_kind_of_caller_takes_over_only_what_it_may() {
    use Takeover::*;
    use Verdict::{Available, InDoubt, Mismatch};
    let ended = |action| after(&open(), action).unwrap();
    let begun = ended(Action::Continue(None, Some(blob("half"))));
    let forgotten = forget(&open(), Version::first(token(2))).record().cloned().unwrap();
    for (record, request, expected) in [
        (ended(Action::Abandon), request(), [InDoubt, InDoubt, Available, Available]),
        (ended(Action::Abandon), asking("other"), [Mismatch; 4]),
        (ended(Action::TurnAway(TTL)), request(), [InDoubt, Available, Available, Available]),
        (ended(Action::TurnAway(TTL)), asking("other"), [Mismatch, Available, Available, Mismatch]),
        (after(&begun, Action::TurnAway(TTL)).unwrap(), asking("other"), [Mismatch; 4]),
        (forgotten, asking("other"), [Available; 4]),
    ] {
        let verdict = |takeover| judge(&record, at(105), &Request { takeover, ..request.clone() });
        assert_eq!([Never, Redelivered, RedeliveredOrInDoubt, Always].map(verdict), expected);
    }
}

#[test]
fn an_attempt_that_does_nothing_leaves_the_key_as_the_attempts_before_it_did() {
    for action in [Action::Release, Action::TurnAway(TTL)] {
        let second_after = |first| {
            let second = claim(&request(), token(2), after(&open(), first).as_ref()).1;
            after(&second, action.clone()).unwrap()
        };
        let [in_doubt, turned_away] = [Action::Abandon, Action::TurnAway(TTL)].map(second_after);
        assert!(matches!(in_doubt, Record { state: State::Abandoned(_), keep: KEEP, .. }));
        assert!(matches!(turned_away, Record { state: State::TurnedAway(_), keep: TTL, .. }));
    }
}

#[test]
fn a_release_after_progress_is_a_doubt_in_any_attempt() {
    let second = claim(&request(), token(2), after(&open(), Action::TurnAway(TTL)).as_ref()).1;
    let begun = after(&second, Action::Continue(None, Some(blob("charged")))).unwrap();
    assert!(matches!(after(&begun, Action::Release).unwrap().state, State::Abandoned(_)));
}

#[test]
fn a_delivery_to_another_path_has_the_same_downstream_key() {
    let delivery = |path| Request { takeover: Takeover::Redelivered, ..asking(path) };
    let first = claim(&delivery("/v1"), token(1), None).1;
    let turned_away = after(&first, Action::TurnAway(TTL));
    for replaced in [turned_away.as_ref(), None] {
        let second = claim(&delivery("/v2"), token(2), replaced).1;
        assert_eq!(second.downstream_key().unwrap(), first.downstream_key().unwrap());
    }
}

#[test]
fn a_forgotten_key_has_new_downstream_keys_even_after_a_release() {
    let of_new_key = claim(&request(), token(2), None).1;
    assert_eq!(of_new_key.downstream_key(), open().downstream_key());
    let forgotten = forget(&open(), Version::first(token(2)));
    let (expect, again) = claim(&request(), token(3), forgotten.record());
    assert_eq!((expect, again.attempt), (Expect::Version(Version::first(token(2))), 1));
    assert_ne!(again.downstream_key(), open().downstream_key());
    let released = after(&again, Action::Release).unwrap();
    assert_eq!((released.state, released.keep), (State::Forgotten, TTL));
}

#[test]
fn a_doubt_of_an_earlier_format_is_kept_and_its_expiry_becomes_its_ttl() {
    let work = Unfinished::foreign(token(1), None);
    let old =
        Record { state: State::Open { work, claimed_at: None, lease: Some(LEASE) }, ..open() };
    assert_eq!(keep_until_settled(&old, at(109)), None);
    let kept = keep_until_settled(&old, at(110)).unwrap();
    assert!(kept.is_kept_until_settled() && !kept.is_open());
    assert_eq!((kept.claim_ttl(), kept.downstream_key()), (Some(KEEP), old.downstream_key()));
    assert_eq!(keep_until_settled(&kept, at(110)), None);
    assert_eq!(keep_until_settled(&after(&open(), Action::TurnAway(TTL)).unwrap(), at(110)), None);
}

#[test]
fn each_report_has_its_conclusion() {
    use Conclusion::*;
    let plain = Evidence {
        has_waited: false,
        has_open_step: false,
        is_resumable: false,
        redelivery: Redelivery::No,
    };
    let waited = Evidence { has_waited: true, ..plain };
    let columns = [
        plain,
        waited,
        Evidence { is_resumable: true, ..waited },
        Evidence { has_open_step: true, ..plain },
        Evidence { redelivery: Redelivery::UntilSuccess, ..plain },
        Evidence { redelivery: Redelivery::UntilSuccess, ..waited },
    ];
    for (report, expected) in [
        (Report::Success, [Completed; 6]),
        (Report::Rejected, [Released, InDoubt, InDoubt, InDoubt, Released, TurnedAway]),
        (Report::NotAdmitted, [TurnedAway, InDoubt, InDoubt, InDoubt, TurnedAway, TurnedAway]),
        (Report::TimedOut, [InDoubt; 6]),
        (Report::ServerError, [Failed, Failed, InDoubt, InDoubt, TurnedAway, TurnedAway]),
        (Report::Refused, [Failed, Failed, Failed, InDoubt, TurnedAway, TurnedAway]),
    ] {
        assert_eq!(columns.map(|evidence| conclude(report, evidence)), expected, "{report:?}");
    }
}
