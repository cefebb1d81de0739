//! The server's one password, and its certificate.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use subtle::ConstantTimeEq;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use super::Options;
use crate::error::{Error, Result, refuse};

/// PostgreSQL's clients prove that they know it, and HTTP's send it as a bearer token.
pub(crate) struct Password(pub(super) String);

impl Password {
    /// The line break that an editor or `echo` adds is no part of it.
    pub(crate) fn new(text: &str, origin: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() || !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            refuse!(
                "{origin} must hold one line of printable ASCII, such as what `openssl rand -hex 24` prints"
            );
        }
        Ok(Self(text.to_owned()))
    }

    pub(super) fn is(&self, given: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(given).into()
    }
}

pub(crate) struct Tls(ServerConfig);

impl Tls {
    pub(crate) fn load(chain: &Path, key: &Path) -> Result<Self> {
        let bad = |path: &Path, what: &str, cause: &dyn std::fmt::Display| {
            Error::invalid(format!("{} must be a PEM file with {what}: {cause}", path.display()))
        };
        let certificates = CertificateDer::pem_file_iter(chain)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .map_err(|cause| bad(chain, "a certificate", &cause))?;
        let private = PrivateKeyDer::from_pem_file(key)
            .map_err(|cause| bad(key, "a key that is not encrypted", &cause))?;
        #[expect(
            deprecated,
            reason = "it has no post-quantum key exchange, and the provider that has takes minutes more to build"
        )]
        let provider = crypto::ring::default_provider();
        ServerConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, private))
            .map(Self)
            .map_err(|cause| bad(chain, &format!("the certificate of the key in {}", key.display()), &cause))
    }

    pub(super) fn acceptor(&self, protocol: &str) -> TlsAcceptor {
        let mut config = self.0.clone();
        config.alpn_protocols = vec![protocol.into()];
        Arc::new(config).into()
    }
}

impl Options {
    /// Refuses to let other machines in without a password.
    pub(crate) fn check(&self) -> Result<()> {
        let is_open = |address: &SocketAddr| !address.ip().to_canonical().is_loopback();
        match [self.http, self.postgres].into_iter().find(is_open) {
            Some(address) if self.password.is_none() => refuse!(
                "other machines can reach {address}, so it needs a password; give --password-file, or set TIDEGATE_PASSWORD"
            ),
            Some(address) if self.tls.is_none() => tracing::warn!(
                "{address} has no TLS, so whoever can watch the network sees rows and HTTP's token; give --tls-cert and --tls-key"
            ),
            _ => {}
        }
        Ok(())
    }
}
