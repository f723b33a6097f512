//! The cryptography behind TLS.
//!
//! rustls picks its default provider by its own Cargo features, and panics if two are on. So
//! onceward turns none on, and leaves that choice to the application.

use std::sync::Arc;

use onceward_core::{Error, ErrorKind, Result};
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// The provider that the application has installed, or else one that needs no feature of rustls.
pub fn provider() -> Result<Arc<CryptoProvider>> {
    let provider = CryptoProvider::get_default().cloned().or_else(|| fallback().map(Arc::new));
    provider.ok_or_else(|| {
        let message = "TLS on this processor needs a provider: call \
                       rustls::crypto::CryptoProvider::install_default before connecting";
        Error::new(ErrorKind::Unsupported, message)
    })
}

/// Graviola panics on a processor that lacks any of these instructions.
fn fallback() -> Option<CryptoProvider> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        let has_ciphers = has!("aes") && has!("pclmulqdq") && has!("avx") && has!("avx2");
        (has_ciphers && has!("bmi1") && has!("bmi2") && has!("adx"))
            .then(rustls_graviola::default_provider)
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::is_aarch64_feature_detected as has;
        (has!("neon") && has!("aes") && has!("pmull") && has!("sha2"))
            .then(rustls_graviola::default_provider)
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    None
}

/// The error for a TLS setting that cannot be used.
pub fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("cannot set up TLS: {cause}"))
}

/// The certificates in PEM text.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(invalid)
}

/// Fails unless at least one of the certificates can be a root.
pub fn roots(certificates: Vec<CertificateDer<'static>>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() { Err(invalid("no root certificate was found")) } else { Ok(roots) }
}
