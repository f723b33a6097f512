//! The checks of encryption that every backend shares. `shared/encryption.rs` runs them on the servers.

mod embedded;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use onceward::{Builder, Error, ErrorKind, Keyring, Outcome, Resolution, RunError, Store};
use onceward_testkit::{claimed, fingerprint, recovered};

use crate::support::*;

pub const EARLIER: [u8; 32] = [1; 32];
pub const CURRENT: [u8; 32] = [2; 32];
/// The first 8 bytes of the SHA-256 of "onceward key id" and the key.
pub const EARLIER_ID: &str = "11ca939efb9514b8";

pub fn with_key(key: [u8; 32]) -> Builder {
    Store::builder().encryption(Keyring::new(key))
}

pub fn key_file(directory: &Path, keys: &[[u8; 32]]) -> PathBuf {
    let path = directory.join(format!("keys-{}", fastrand::u32(..)));
    std::fs::write(&path, Vec::from_iter(keys.iter().map(hex::encode)).join("\n")).unwrap();
    path
}

/// A text that stands for a card number.
pub struct Secret(pub String);

impl Secret {
    pub fn new() -> Self {
        Self(format!("secret-{:032x}", fastrand::u128(..)))
    }

    /// The files under `path` that hold it: as it is, in hex, or in base64 at any offset.
    pub fn found_in(&self, path: impl AsRef<Path>) -> String {
        let in_base64 = (0..3).map(|skipped| BASE64_STANDARD.encode(&self.0[skipped..][..30]));
        let spellings = in_base64.chain([self.0.clone(), hex::encode(&self.0)]);
        let patterns = spellings.flat_map(|spelling| ["-e".into(), spelling]);
        let mut grep = Command::new("grep");
        let found = grep.arg("-rlasF").args(patterns).arg(path.as_ref()).output().unwrap();
        String::from_utf8(found.stdout).unwrap()
    }

    /// Stores it in each place that any backend has, and writes all that is logged to `log`.
    pub fn store_in(&self, store: &Store, log: &Path) {
        let log = Arc::new(std::fs::File::create(log).unwrap());
        let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        let _logging = tracing::subscriber::set_default(logger.with_writer(log).finish());
        let (tenant, secret) = (store.tenant("shop").unwrap(), &self.0);
        complete(&tenant, "completed", secret);
        claimed(claim(&tenant, "failed")).fail(secret).blocking().unwrap();
        claimed(claim(&tenant, "progress")).save_progress(secret).blocking().unwrap();
        let steps = tenant.run("steps", secret, async |attempt| {
            attempt.step("charge", async |_| Ok(secret.clone())).await?;
            Err::<(), _>("cut off".into())
        });
        assert!(steps.store_request().blocking().is_err());
        let batch = tenant.run_many([("batch", 1)], async |_| vec![Ok(secret.clone())]);
        assert!(batch.blocking().unwrap()[0].is_ok());
        drop(claim(&tenant, "resolved"));
        let stuck = tenant.get("resolved").blocking().unwrap().unwrap();
        store.resolve(&stuck, Resolution::Complete(secret.clone().into())).blocking().unwrap();
        let until = std::time::SystemTime::now() + HOUR;
        let foreign = onceward::Record::completed("shop", "imported", secret, until).unwrap();
        store.import([foreign]).blocking().unwrap();
        drop(tenant.claim("bare", fingerprint()).label(format!("POST /reset/{secret}")).blocking());
        tracing::info!(?store, ?stuck, "done");
    }

    pub fn assert_readable_in(&self, store: &Store) {
        let (tenant, secret) = (store.tenant("shop").unwrap(), self.0.as_bytes());
        for key in ["completed", "failed", "resolved", "imported"] {
            let (Outcome::Completed(it) | Outcome::Failed(it)) = claim(&tenant, key).unwrap()
            else {
                panic!("{key} does not replay")
            };
            assert_eq!((it.bytes(), &*result_of(&tenant, key).unwrap()), (secret, secret));
        }
        let batch = tenant.run("batch", &1, async |_| Ok(String::new())).blocking();
        assert_eq!(batch.unwrap().value, self.0);
        assert_eq!(recovered(claim(&tenant, "progress")).progress(), Some(secret));
        let Err(RunError::InDoubt(record)) =
            tenant.run("steps", &self.0, async |_| Ok(())).blocking()
        else {
            panic!("it is not in doubt")
        };
        let json = format!("{:?}", self.0);
        assert_eq!(
            (record.request(), record.steps()[0].json.as_ref()),
            (Some(json.as_bytes()), Some(&json))
        );
    }
}

#[track_caller]
fn assert_needs_key<T: std::fmt::Debug>(answer: Result<T, Error>) {
    let error = answer.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Encryption && error.to_string().contains(EARLIER_ID),
        "{error:?}"
    );
}

/// For a store that holds a [`Secret`] under the key `EARLIER`, and was opened without that key.
pub fn assert_refuses_all(store: &Store) {
    let tenant = store.tenant("shop").unwrap();
    for key in ["completed", "failed", "progress", "resolved", "imported", "bare"] {
        assert_needs_key(claim(&tenant, key));
        assert_needs_key(tenant.get(key).blocking());
        assert_needs_key(tenant.claim_many([(key, fingerprint())]).blocking().unwrap().remove(0));
    }
    let exported = onceward_testkit::conformance::records::all_pages(|after| store.export(after));
    assert_eq!(exported.len(), 8);
    for record in exported.values() {
        assert!(!record.is_readable() && record.steps().is_empty());
        assert_eq!((record.result(), record.progress(), record.request()), (None, None, None));
        if record.status() == onceward::Status::Abandoned {
            assert_needs_key(store.resolve(record, Resolution::Fail("{}".into())).blocking());
        }
    }
    let mut after = None;
    assert_needs_key(loop {
        match store.unfinished(Duration::ZERO, after).blocking() {
            Ok(page) if page.next.is_some() => after = page.next,
            last => break last,
        }
    });
    assert_needs_key(store.reconciler().backoff(Duration::ZERO, HOUR).next_blocking());
}

/// Imports the export's line for the key `completed` under other names, and claims those.
pub fn assert_ciphertext_cannot_move(
    export: &Path,
    import: impl Fn(&Path),
    open: impl Fn() -> Store,
) {
    let lines = std::fs::read_to_string(export).unwrap();
    let line = lines.lines().find(|line| line.contains(r#""key":"completed""#)).unwrap();
    let moved = [
        line.replace(r#""key":"completed""#, r#""key":"moved""#),
        line.replace(r#""tenant":"shop""#, r#""tenant":"other""#),
        line.replace(
            r#""tenant":"shop","key":"completed""#,
            r#""tenant":"shopc","key":"ompleted""#,
        ),
    ];
    std::fs::write(export.with_extension("moved"), moved.join("\n")).unwrap();
    import(&export.with_extension("moved"));
    let store = open();
    for (tenant, key) in [("shop", "moved"), ("other", "completed"), ("shopc", "ompleted")] {
        let error = claim(&store.tenant(tenant).unwrap(), key).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
    }
}

/// `open` opens one store again and again, and `import` runs the tool on it without keys.
pub fn assert_clear_text_is_refused(
    open: impl Fn(Builder) -> Store,
    import: impl Fn(&Path) -> ToolRun,
) {
    let shop = |builder| open(builder).tenant("shop").unwrap();
    complete(&shop(Store::builder()), "before", "clear");
    drop(claim(&shop(Store::builder()), "stuck"));
    complete(&shop(with_key(EARLIER)), "after", "secret");

    let keyless = open(Store::builder());
    let tenant = keyless.tenant("shop").unwrap();
    let stuck = tenant.get("stuck").blocking().unwrap().unwrap();
    let refusals = [
        claim(&tenant, "new").map(drop),
        claim(&tenant, "stuck").map(drop),
        keyless.resolve(&stuck, Resolution::Fail("clear".into())).blocking(),
        keyless.health().blocking(),
    ];
    assert_eq!(refusals.map(|it| it.map_err(|it| it.kind())), [Err(ErrorKind::Encryption); 4]);
    assert!(matches!(claim(&tenant, "before"), Ok(Outcome::Completed(_))));
    assert_eq!(keyless.stats().blocking().unwrap().usage.keys, 3);
    drop((tenant, keyless));

    let file = tempfile::NamedTempFile::new().unwrap();
    let line = r#"{"tenant":"shop","key":"k","status":"completed","result":"clear","expires_at":"2100-01-01T00:00:00Z"}"#;
    std::fs::write(&file, line).unwrap();
    import(file.path()).assert_failed(1, "--key-file");
}

/// `open` opens one store again and again.
pub fn assert_encrypting_can_be_stopped(open: impl Fn(Builder) -> Store) {
    let shop = |builder| open(builder).tenant("shop").unwrap();
    complete(&shop(with_key(EARLIER)), "encrypted", "secret");
    let stopped = shop(with_key(EARLIER).stop_encrypting());
    assert_eq!(result_of(&stopped, "encrypted").unwrap(), b"secret");
    complete(&stopped, "clear", "plain");
    drop(stopped);
    let keyless = shop(Store::builder());
    assert_eq!(result_of(&keyless, "clear").unwrap(), b"plain");
    complete(&keyless, "new", "plain");
}
