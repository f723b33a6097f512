//! What `sslmode` and its neighbours ask for.

use std::sync::Arc;

use onceward::Result;
use onceward_remote::tls::{certificates, invalid, provider, roots};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::connection_string::{self, Parameters};

pub(crate) struct Tls {
    pub(crate) mode: SslMode,
    /// `None` if TLS is off.
    pub(crate) connector: Option<MakeRustlsConnect>,
}

/// How much of the server's certificate is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Check {
    Nothing,
    Issuer,
    IssuerAndName,
}

fn read(parameter: &str, path: &str) -> Result<Vec<u8>> {
    std::fs::read(path)
        .map_err(|error| invalid(format!("cannot read {parameter} {path:?}: {error}")))
}

impl Tls {
    /// Takes its parameters out. `own_roots` are the builder's.
    pub(crate) fn new(parameters: &mut Parameters, own_roots: Option<Vec<u8>>) -> Result<Self> {
        let (ssl, root_file) = (parameters.take("ssl")?, parameters.take("sslrootcert")?);
        let identity = (parameters.take("sslcert")?, parameters.take("sslkey")?);
        let uses_system_roots = root_file.as_deref() == Some("system");
        let root_file = root_file.filter(|_| !uses_system_roots);
        let is_implied = uses_system_roots || matches!(ssl.as_deref(), Some("true" | "1"));
        let asked = parameters.take("sslmode")?;
        let (mode, check) =
            match asked.as_deref().unwrap_or(if is_implied { "require" } else { "prefer" }) {
                "verify-ca" => (SslMode::Require, Check::Issuer),
                "disable" | "allow" | "prefer" | "require" | "no-verify" if own_roots.is_some() => {
                    (SslMode::Require, Check::IssuerAndName)
                }
                "disable" => return Ok(Self { mode: SslMode::Disable, connector: None }),
                "allow" | "prefer" if root_file.is_some() => (SslMode::Prefer, Check::Issuer),
                // Whoever could forge a certificate could as well refuse TLS.
                "allow" | "prefer" => (SslMode::Prefer, Check::Nothing),
                "no-verify" => (SslMode::Require, Check::Nothing),
                "require" if root_file.is_some() => (SslMode::Require, Check::Issuer),
                "require" | "verify-full" => (SslMode::Require, Check::IssuerAndName),
                _ => return Err(connection_string::invalid("invalid value for option `sslmode`")),
            };
        let roots = match (own_roots, root_file) {
            _ if check == Check::Nothing => RootCertStore::empty(),
            (Some(pem), _) => roots(certificates(&pem)?)?,
            (None, Some(path)) => roots(certificates(&read("sslrootcert", &path)?)?)?,
            (None, None) => roots(rustls_native_certs::load_native_certs().certs)?,
        };
        let provider = provider()?;
        let verifier =
            Verifier { check, roots, algorithms: provider.signature_verification_algorithms };
        let config =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config
            .map_err(invalid)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match identity {
            (None, None) => config.with_no_client_auth(),
            (Some(chain), Some(key)) => {
                let key = PrivateKeyDer::from_pem_slice(&read("sslkey", &key)?).map_err(invalid)?;
                let chain = certificates(&read("sslcert", &chain)?)?;
                config.with_client_auth_cert(chain, key).map_err(invalid)?
            }
            _ => return Err(invalid("sslcert and sslkey go together")),
        };
        // `sslnegotiation=direct` needs it, and libpq always sends it.
        config.alpn_protocols = vec![b"postgresql".into()];
        Ok(Self { mode, connector: Some(MakeRustlsConnect::new(config)) })
    }
}

#[derive(Debug)]
struct Verifier {
    check: Check,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.check != Check::Nothing {
            let (parsed, algorithms) =
                (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                algorithms,
            )?;
            if self.check == Check::IssuerAndName {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
