//! TLS client settings that accept the certificates and keys that Go's TLS library, and so Kubernetes, accepts.

use std::sync::{Arc, OnceLock};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::error::{Context, Error, Result};
use crate::model::TlsFiles;

/// How a server's certificate is verified.
pub enum Trust<'a> {
    SystemRoots,
    /// The CAs in this PEM text.
    Bundle(&'a [u8]),
    /// Not at all.
    Any,
    /// It is stored here and then rejected, which ends the handshake.
    Record(Arc<OnceLock<Vec<u8>>>),
}

fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

/// Pairs a client certificate with its key. rustls's own check of the pair refuses X.509 v1, which `openssl x509 -req`
/// writes and Kubernetes accepts.
pub fn identity(certificate_pem: &[u8], key_pem: &[u8]) -> Result<CertifiedKey> {
    let (chain, key) = (certificates(certificate_pem), PrivateKeyDer::from_pem_slice(key_pem).ok());
    let key = key.and_then(|key| default_provider().key_provider.load_private_key(key).ok());
    let key =
        key.ok_or_else(|| Error::failed("the client key is not an ECDSA, Ed25519 or RSA key of 2048 bits or more"))?;
    let leaf = chain.first().and_then(|der| X509Certificate::from_der(der).ok());
    let (_, leaf) = leaf.ok_or_else(|| Error::failed("the client certificate is missing or damaged"))?;
    if key.public_key().is_some_and(|public| public.as_ref() != leaf.public_key().raw) {
        return Err(Error::failed("the client key does not belong to the client certificate"));
    }
    Ok(CertifiedKey::new(chain, key))
}

pub fn client_config(trust: Trust, identity: Option<CertifiedKey>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
    let builder = builder.with_safe_default_protocol_versions().context("TLS")?;
    let with = |verifier: Verifier| builder.clone().dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let builder = match trust {
        Trust::SystemRoots => builder.clone().with_platform_verifier().context("this host's CA certificates")?,
        Trust::Bundle(pem) => with(Verifier::of_bundle(pem)?),
        Trust::Any => with(Verifier::Any),
        Trust::Record(slot) => with(Verifier::Record(slot)),
    };
    Ok(match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    })
}

pub fn from_files(files: &TlsFiles) -> Result<ClientConfig> {
    let read = |path: &std::path::Path| match path.as_os_str().is_empty() {
        true => Ok(None),
        false => std::fs::read(path).map(Some).context(path.display()),
    };
    let pair = read(&files.certificate)?.zip(read(&files.key)?);
    let pair = pair.map(|(certificate, key)| identity(&certificate, &key)).transpose();
    let pair = pair.map_err(|error| error.within(files.certificate.display()))?;
    client_config(read(&files.ca)?.as_deref().map_or(Trust::SystemRoots, Trust::Bundle), pair)
        .map_err(|error| error.within(files.ca.display()))
}

#[derive(Debug)]
enum Verifier {
    Bundle(Arc<WebPkiServerVerifier>, Vec<CertificateDer<'static>>),
    Any,
    Record(Arc<OnceLock<Vec<u8>>>),
}

type TlsResult<T> = std::result::Result<T, rustls::Error>;

impl Verifier {
    fn of_bundle(pem: &[u8]) -> Result<Self> {
        let (bundle, mut roots) = (certificates(pem), RootCertStore::empty());
        roots.add_parsable_certificates(bundle.clone());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), default_provider().into()).build();
        Ok(Self::Bundle(verifier.map_err(|_| Error::failed("the CA file holds no certificate"))?, bundle))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        let is_in_date = || X509Certificate::from_der(certificate).is_ok_and(|(_, own)| own.validity().is_valid());
        match self {
            // Go trusts a server certificate that is itself in the bundle, as a self-signed one is.
            Self::Bundle(_, bundle) if bundle.contains(certificate) && is_in_date() => {
                rustls::client::verify_server_name(&certificate.try_into()?, name)?;
            }
            Self::Bundle(cas, _) => return cas.verify_server_cert(certificate, chain, name, ocsp, now),
            Self::Any => {}
            Self::Record(slot) => {
                let _ = slot.set(certificate.to_vec());
                return Err(rustls::CertificateError::ApplicationVerificationFailure.into());
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        let Self::Bundle(cas, _) = self else { return Ok(HandshakeSignatureValid::assertion()) };
        cas.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        let Self::Bundle(cas, _) = self else { return Ok(HandshakeSignatureValid::assertion()) };
        cas.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        default_provider().signature_verification_algorithms.supported_schemes()
    }
}
