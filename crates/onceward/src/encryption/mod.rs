//! Encrypts what is handed to a backend, and decrypts what a caller is about to be shown.

#[cfg_attr(not(feature = "encryption"), path = "no_keyring.rs")]
mod keyring;

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[cfg(feature = "encryption")]
pub use keyring::Keyring;
#[cfg(not(feature = "encryption"))]
pub(crate) use keyring::Keyring;
use onceward_core::{
    Blob, Error, ErrorKind, KeyId, Record, RecordId, Result, RowValue, State, Write, random_u64,
};

const NONCE_BYTES: usize = 12;
const TAG_BYTES: usize = 16;
/// How much longer a ciphertext is than its plaintext.
pub(crate) const OVERHEAD_BYTES: usize = NONCE_BYTES + TAG_BYTES;

type Nonce = [u8; NONCE_BYTES];

/// What a ciphertext stands for. The numbers are part of the stored format.
#[derive(Clone, Copy)]
enum Purpose {
    Success = 0,
    Refusal = 1,
    Progress = 2,
    Request = 3,
    Row = 4,
}

/// Where a row is. `id` joins its tenant and its key.
pub(crate) struct RowPlace<'a> {
    pub(crate) table: &'a str,
    pub(crate) id: RecordId,
}

/// What a ciphertext is bound to, so that it decrypts nowhere else.
fn context(purpose: Purpose, table: &str, id: &RecordId) -> Vec<u8> {
    [&[purpose as u8, table.len() as u8], table.as_bytes(), id.as_bytes()].concat()
}

/// Counts up from a random start, which spares each value a call to the system.
///
/// Two copies of a process, after a fork or a restored snapshot, repeat each other's nonces. That
/// would break most ciphers. AES-GCM-SIV then reveals only that one key got the same value twice.
struct Nonces {
    start: u128,
    used: AtomicU64,
}

impl Nonces {
    fn new() -> Result<Self> {
        let start = u128::from(random_u64()?) << 64 | u128::from(random_u64()?);
        Ok(Self { start, used: AtomicU64::new(0) })
    }

    fn next(&self) -> Nonce {
        let number = self.start.wrapping_add(self.used.fetch_add(1, Relaxed).into()).to_le_bytes();
        std::array::from_fn(|index| number[index])
    }
}

/// A store's encryption. Without a keyring it changes nothing, and refuses all ciphertext.
pub(crate) struct Encryption {
    keyring: Option<Keyring>,
    nonces: Nonces,
}

impl Encryption {
    pub(crate) fn new(keyring: Option<Keyring>) -> Result<Self> {
        Ok(Self { keyring, nonces: Nonces::new()? })
    }

    pub(crate) fn is_on(&self) -> bool {
        self.keyring.is_some()
    }

    /// It marks a claim that has nothing to encrypt too, so that nobody without the key can take it
    /// over or resolve it, and store its result in clear text.
    #[inline]
    pub(crate) fn encrypt(&self, write: Write) -> Write {
        match (&self.keyring, write) {
            (Some(keyring), Write::Put(record)) => Write::Put(self.encrypt_record(keyring, record)),
            (Some(keyring), Write::Restore(record)) => {
                Write::Restore(self.encrypt_record(keyring, record))
            }
            (_, write) => write,
        }
    }

    fn encrypt_record(&self, keyring: &Keyring, record: Record) -> Record {
        if record.encrypted_with().is_some() {
            return record;
        }
        let Ok(encrypted) = convert(record, Some(keyring.current()), |context, plain| {
            Ok::<_, Infallible>(keyring.encrypt(context, plain, self.nonces.next()))
        });
        encrypted
    }

    #[inline]
    pub(crate) fn decrypt(&self, stored: Arc<Record>) -> Result<Arc<Record>> {
        let Some(key) = stored.encrypted_with() else { return Ok(stored) };
        let describe = || format!("{:?}", stored.id);
        let keyring = self.keyring_with(key, describe)?;
        let decrypted = convert((*stored).clone(), None, |context, sealed| {
            keyring.decrypt(key, context, sealed).ok_or_else(|| not_authentic(describe()))
        });
        decrypted.map(Arc::new)
    }

    /// The stored form of a row's value.
    pub(crate) fn encrypt_row<'a>(&self, place: &RowPlace<'_>, value: &'a [u8]) -> Cow<'a, [u8]> {
        let Some(keyring) = &self.keyring else { return RowValue::plain(value).encode() };
        let context = context(Purpose::Row, place.table, &place.id);
        let bytes = &keyring.encrypt(&context, value, self.nonces.next());
        RowValue { encrypted_with: Some(keyring.current()), bytes }.encode().into_owned().into()
    }

    pub(crate) fn decrypt_row(&self, place: &RowPlace<'_>, stored: &[u8]) -> Result<Vec<u8>> {
        let RowValue { encrypted_with, bytes } = RowValue::decode(stored);
        let Some(key) = encrypted_with else { return Ok(bytes.into()) };
        let describe = || format!("in table {:?}, the {:?}", place.table, place.id);
        let context = context(Purpose::Row, place.table, &place.id);
        let decrypted = self.keyring_with(key, describe)?.decrypt(key, &context, bytes);
        decrypted.map(|plain| plain.to_vec()).ok_or_else(|| not_authentic(describe()))
    }

    fn keyring_with(&self, key: KeyId, describe: impl Fn() -> String) -> Result<&Keyring> {
        let ids = self.keyring.as_ref().map(Keyring::ids).unwrap_or_default();
        self.keyring.as_ref().filter(|_| ids.contains(&key)).ok_or_else(|| {
            let given = match ids.iter().map(KeyId::to_string).collect::<Vec<_>>().join(", ") {
                none if none.is_empty() => "no encryption key was given".into(),
                ids => format!("the keyring has only {ids}"),
            };
            let message = format!("{} needs the encryption key {key}, and {given}", describe());
            Error::new(ErrorKind::Encryption, message)
        })
    }
}

fn not_authentic(what: String) -> Error {
    let message = format!("{what} does not decrypt: it was changed, or moved from another key");
    Error::new(ErrorKind::Damaged, message)
}

/// Replaces each of the caller's values in the record. `change` gets its context and its bytes.
fn convert<E>(
    mut record: Record,
    encrypted_with: Option<KeyId>,
    change: impl Fn(&[u8], &[u8]) -> Result<Blob, E>,
) -> Result<Record, E> {
    let change = |purpose, bytes: &[u8]| change(&context(purpose, "", &record.id), bytes);
    let request = record.extras.as_ref().and_then(|extras| extras.request.as_deref());
    let request = request.map(|request| change(Purpose::Request, request)).transpose()?;
    let (purpose, payload) = match &mut record.state {
        State::Completed(result) => (Purpose::Success, Some(result)),
        State::Failed(result) => (Purpose::Refusal, Some(result)),
        State::Open { work, .. } | State::Abandoned(work) => {
            (Purpose::Progress, work.progress.as_mut())
        }
    };
    if let Some(payload) = payload {
        *payload = change(purpose, payload)?;
    }
    Ok(record.with_extras(|it| (it.request, it.encrypted_with) = (request, encrypted_with)))
}
