//! What each fuzz target does with its input. It is here so that `cargo test` can replay seeds.

#[allow(dead_code, reason = "the tool is a binary, so its decoder is linked here")]
mod line;

use std::sync::LazyLock;

use onceward::internal::Request;
use onceward_core::json::{self, NullMembers};
use onceward_core::{StoredFingerprint, TenantName, Timestamp, codec};
use onceward_engine::hush_redb_panics;
use onceward_http::internal::{parse_key, read_kept_request};
use onceward_http::{decode_response, encode_response, request_fingerprint};

use crate::damage::{Ending, Specimen};
use crate::dice::Dice;
use crate::sim::{self, Faults};

/// A fuzz target. It panics on a broken promise.
pub type Target = fn(&[u8]);

/// Each target, by the name of its folder in `fuzz/seeds`.
pub const TARGETS: [(&str, Target); 6] = [
    ("operations", operations),
    ("journal", journal),
    ("directory", directory),
    ("decoders", decoders),
    ("http", http),
    ("socket", socket),
];

static SPECIMENS: LazyLock<[Specimen; 2]> =
    LazyLock::new(|| [Ending::Killed, Ending::Closed].map(Specimen::new));

/// Calls, clock steps, faults and crashes, checked against the model.
pub fn operations(input: &[u8]) {
    hush_redb_panics();
    sim::run(Dice::from_bytes(input), 400, Faults::Random);
}

/// Damage to the journal of a store that was killed.
pub fn journal(input: &[u8]) {
    hush_redb_panics();
    SPECIMENS[0].examine(&SPECIMENS[0].mangled(&mut Dice::from_bytes(input), &["journal"]));
}

/// Damage to any file, and a salvage of what is left.
pub fn directory(input: &[u8]) {
    hush_redb_panics();
    let mut dice = Dice::from_bytes(input);
    let specimen = &SPECIMENS[dice.below(2)];
    let disk = specimen.mangled(&mut dice, &crate::damage::FILE_KINDS);
    if dice.one_in(8) {
        specimen.salvage(&disk);
    } else {
        specimen.examine(&disk);
    }
}

/// Each decoder outside the HTTP layer, without the checksums that normally shield it.
pub fn decoders(input: &[u8]) {
    let _ = onceward_engine::decode_untrusted(input);
    let id = TenantName::new("tenant").expect("a short name").id(b"key");
    let _ = onceward_remote::read_record(&id, Timestamp::default(), input);
    if let Some(fingerprint) = str::from_utf8(input).ok().and_then(StoredFingerprint::parse) {
        assert_eq!(fingerprint.to_string().as_bytes(), input.to_ascii_lowercase());
    }
    if let Some(canonical) = json::canonical(input, NullMembers::Omit) {
        let padded = [b" \r\n", input, b"\t"].concat();
        assert_eq!(json::canonical(&padded, NullMembers::Omit), Some(canonical));
    }
    let read = |text: &[u8]| match line::read(text) {
        Ok(line::Item::Record(record)) => Some(record),
        _ => None,
    };
    let write = |record| serde_json::to_vec(&line::Line::of(record)).expect("plain fields");
    if let Some(exported) = read(input).map(write) {
        assert_eq!(read(&exported).map(write), Some(exported));
    }
}

/// The header, the fingerprints and the stored response.
pub fn http(input: &[u8]) {
    if let Ok(key) = parse_key(input) {
        let quoted = format!("\"{}\"", key.replace('\\', "\\\\").replace('"', "\\\""));
        assert_eq!(parse_key(quoted.as_bytes()), Ok(key));
    }
    let fingerprint = |content_type: &str, body: &[u8]| {
        let request = http::Request::post("/").header("content-type", content_type).body(());
        request_fingerprint(&request.expect("a valid request").into_parts().0, body)
    };
    assert_ne!(
        fingerprint("application/json", input),
        fingerprint("application/json", &[b"[", input, b"]"].concat())
    );
    fingerprint("multipart/form-data; boundary=B", input);
    if !input.windows(2).any(|pair| pair == b"--") {
        let [one, other] = ["one", "other"].map(|boundary| {
            let head = format!("--{boundary}\r\nContent-Disposition: form-data; name=a\r\n\r\n");
            let body = [head.as_bytes(), input, format!("\r\n--{boundary}--").as_bytes()].concat();
            fingerprint(&format!("multipart/form-data; boundary={boundary}"), &body)
        });
        assert_eq!(one, other);
    }
    read_kept_request(&[onceward_core::response::KEPT_REQUEST_MAGIC, input].concat());
    if let Some(response) = decode_response(input).map(|response| response.map(|_| input)) {
        let again = decode_response(&encode_response(&response)).expect("our own encoding");
        assert_eq!(again.status(), response.status());
    }
}

/// The messages between a host, its guests and the tool.
pub fn socket(input: &[u8]) {
    onceward::internal::decode_untrusted(input);
    let _ = codec::decode::<Request>(input);
}
