use onceward_core::{Blob, Error, ErrorKind, Result};

pub(crate) const NAME_BYTES_MAX: usize = 4096;
const PAYLOAD_BYTES_MAX: usize = 64 << 20;

/// The sizes that a store accepts, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) tenant: usize,
    pub(crate) key: usize,
    pub(crate) result: usize,
    pub(crate) transaction: usize,
}

impl Default for Limits {
    fn default() -> Self {
        // A result of 1 MiB still fits behind the headers of an HTTP response.
        Self { tenant: 255, key: 1024, result: (1 << 20) + (64 << 10), transaction: 1 << 20 }
    }
}

impl Limits {
    pub(crate) fn validate(&self) -> Result<()> {
        let settings = [
            ("max_tenant_name_bytes", self.tenant, NAME_BYTES_MAX),
            ("max_key_bytes", self.key, NAME_BYTES_MAX),
            ("max_result_bytes", self.result, PAYLOAD_BYTES_MAX),
            ("max_transaction_bytes", self.transaction, PAYLOAD_BYTES_MAX),
        ];
        match settings.into_iter().find(|(_, value, most)| !(1..=*most).contains(value)) {
            Some((name, value, most)) => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{name} is {value}; it must be from 1 to {most}"),
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn check_tenant(&self, name: &str) -> Result<()> {
        check_name("tenant name", name.len(), self.tenant)
    }

    #[inline]
    pub(crate) fn check_key(&self, key: &[u8]) -> Result<()> {
        check_name("key", key.len(), self.key)
    }

    #[inline]
    pub(crate) fn check_payload(&self, what: &str, bytes: &[u8]) -> Result<()> {
        check_size(what, bytes.len(), self.result)
    }

    /// A recovery point shares the limit with the request that is stored beside it.
    pub(crate) fn progress(&self, bytes: &[u8], request: Option<&[u8]>) -> Result<Blob> {
        let limit = self.result.saturating_sub(request.map_or(0, <[u8]>::len));
        check_size("recovery point", bytes.len(), limit).map(|()| bytes.into())
    }

    /// Copies a result or a request, unless it is too large.
    #[inline]
    pub(crate) fn payload(&self, what: &str, bytes: &[u8]) -> Result<Blob> {
        self.check_payload(what, bytes).map(|()| bytes.into())
    }
}

#[inline]
fn check_name(what: &str, length: usize, limit: usize) -> Result<()> {
    if length == 0 {
        return Err(Error::new(ErrorKind::InvalidInput, format!("the {what} is empty")));
    }
    check_size(what, length, limit)
}

#[inline]
fn check_size(what: &str, length: usize, limit: usize) -> Result<()> {
    if length > limit {
        return Err(too_large(what, length, limit));
    }
    Ok(())
}

#[cold]
fn too_large(what: &str, length: usize, limit: usize) -> Error {
    Error::new(ErrorKind::TooLarge, format!("the {what} is {length} bytes; the limit is {limit}"))
}
