use std::sync::Arc;

use onceward::{Error, ErrorKind, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;

pub(crate) enum Trust<'a> {
    /// As libpq's `prefer`. Whoever could forge a certificate could as well refuse TLS.
    Anyone,
    System,
    Pem(&'a [u8]),
}

pub(crate) fn connector(trust: Trust<'_>) -> Result<MakeRustlsConnect> {
    let invalid =
        |cause: String| Error::new(ErrorKind::InvalidInput, format!("cannot set up TLS: {cause}"));
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let anyone = Anyone(provider.signature_verification_algorithms);
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.map_err(|error| invalid(error.to_string()))?;
    let certificates = match trust {
        Trust::Anyone => {
            let config = config.dangerous().with_custom_certificate_verifier(Arc::new(anyone));
            return Ok(MakeRustlsConnect::new(config.with_no_client_auth()));
        }
        Trust::System => rustls_native_certs::load_native_certs().certs,
        Trust::Pem(pem) => (CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>())
            .map_err(|error| invalid(error.to_string()))?,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(invalid("no root certificate was found".into()));
    }
    Ok(MakeRustlsConnect::new(config.with_root_certificates(roots).with_no_client_auth()))
}

#[derive(Debug)]
struct Anyone(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
