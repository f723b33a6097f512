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
    Blob, EncryptionMark, Error, ErrorKind, Extras, KeyId, Record, RecordId, Result, RowValue,
    State, StoredFingerprint, Write, codec, random_u64,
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
    Details = 5,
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
    /// Whether the keys only decrypt.
    has_stopped: bool,
    nonces: Nonces,
}

impl Encryption {
    pub(crate) fn new(keyring: Option<Keyring>, mark: EncryptionMark) -> Result<Self> {
        Ok(Self { keyring, has_stopped: mark == EncryptionMark::Clear, nonces: Nonces::new()? })
    }

    fn keys_to_encrypt(&self) -> Option<&Keyring> {
        self.keyring.as_ref().filter(|_| !self.has_stopped)
    }

    pub(crate) fn has_key(&self, id: KeyId) -> bool {
        self.keyring.as_ref().is_some_and(|keyring| keyring.ids().contains(&id))
    }

    pub(crate) fn is_on(&self) -> bool {
        self.keys_to_encrypt().is_some()
    }

    /// It marks a claim that has nothing to encrypt too, so that nobody without the key can take it
    /// over or resolve it, and store its result in clear text.
    #[inline]
    pub(crate) fn encrypt(&self, write: &mut Write) {
        if let (Some(keyring), Write::Put(record) | Write::Restore(record)) =
            (self.keys_to_encrypt(), write)
            && record.is_clear_text()
        {
            *record = self.encrypt_record(keyring, record.clone());
        }
    }

    fn encrypt_record(&self, keyring: &Keyring, record: Record) -> Record {
        let Ok(encrypted) =
            convert(pack_details(record), Some(keyring.current()), |context, plain| {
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
        unpack_details(decrypted?).map(Arc::new)
    }

    /// The stored form of a row's value.
    pub(crate) fn encrypt_row<'a>(&self, place: &RowPlace<'_>, value: &'a [u8]) -> Cow<'a, [u8]> {
        let Some(keyring) = self.keys_to_encrypt() else { return RowValue::plain(value).encode() };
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

/// Moves what describes the request into one value, which is encrypted like the others. A label may
/// hold a secret path, and a fingerprint would confirm a guess at a card number.
fn pack_details(mut record: Record) -> Record {
    let fingerprint = std::mem::replace(&mut record.fingerprint, StoredFingerprint::Encrypted);
    record.with_extras(|it| {
        let details =
            (fingerprint, it.label.take(), it.request_type.take(), it.downstream_scope.take());
        it.encrypted_details = Some(codec::encode(&details).as_slice().into());
    })
}

/// A record of format 2 has its details in clear text.
fn unpack_details(record: Record) -> Result<Record> {
    let Some(details) = record.extras.as_ref().and_then(|it| it.encrypted_details.clone()) else {
        return Ok(record);
    };
    let (fingerprint, label, request_type, scope) = codec::decode(&details)?;
    Ok(Record { fingerprint, ..record }.with_extras(|it| {
        (it.label, it.request_type, it.downstream_scope) = (label, request_type, scope);
        it.encrypted_details = None;
    }))
}

/// Replaces each of the caller's values in the record. `change` gets its context and its bytes.
fn convert<E>(
    mut record: Record,
    encrypted_with: Option<KeyId>,
    change: impl Fn(&[u8], &[u8]) -> Result<Blob, E>,
) -> Result<Record, E> {
    let mut extras = record.extras.take().map(Arc::unwrap_or_clone).unwrap_or_default();
    let payload = match &mut record.state {
        State::Completed(result) => (Purpose::Success, Some(result)),
        State::Failed(result) => (Purpose::Refusal, Some(result)),
        State::Open { work, .. } | State::Abandoned(work) | State::TurnedAway(work) => {
            (Purpose::Progress, work.progress.as_mut())
        }
        State::Forgotten | State::Erased => (Purpose::Progress, None),
    };
    let request = (Purpose::Request, extras.request.as_mut());
    let details = (Purpose::Details, extras.encrypted_details.as_mut());
    for (purpose, value) in [payload, request, details] {
        if let Some(value) = value {
            *value = change(&context(purpose, "", &record.id), value)?;
        }
    }
    Ok(record.with_extras(|it| *it = Extras { encrypted_with, ..extras }))
}
