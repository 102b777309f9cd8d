//! Plain GETs to servers other than the Kubernetes API.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Uri};
use http_body_util::BodyExt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};

use super::transport;
use crate::error::{Context, Error, Result, within};
use crate::model::TlsFiles;

const TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_REDIRECTS: usize = 3;

#[derive(Clone, Copy)]
pub enum Trust<'a> {
    /// Trusts the system's CAs, and uses the proxy from the environment if one is set.
    Internet,
    /// Skips verification, for a component on this host that generates a self-signed certificate at startup. No
    /// credentials are sent to it.
    OwnHost,
    Files(&'a TlsFiles),
}

/// Fetches a short text, with a timeout of a few seconds.
pub async fn get(url: &str, trust: Trust<'_>) -> Result<String> {
    let mut body = Vec::new();
    let mut keep = |bytes: &[u8]| {
        body.extend(bytes.iter().take(MAX_TEXT_BYTES.saturating_sub(body.len())));
        Ok(())
    };
    within(TIMEOUT, download(url, trust, &mut keep)).await.map_err(|error| error.within(url))?;
    Ok(String::from_utf8_lossy(&body).into_owned())
}

/// Streams a body of any size to `sink`. Errors omit the URL, because it may be a presigned one.
pub async fn download(url: &str, trust: Trust<'_>, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut url: Uri = url.parse().context("not a URL")?;
    for _ in 0..=MAX_REDIRECTS {
        let origin =
            format!("{}://{}", url.scheme_str().unwrap_or("https"), url.authority().map_or("", |a| a.as_str()));
        let request = Request::get(url.path_and_query().map_or("/", |path| path.as_str())).body(Bytes::new().into());
        let (client, request) = (transport::client(config(&origin, trust).await?)?, request.context("not a URL")?);
        let (head, mut body) =
            within(IDLE_TIMEOUT, async { client.send(request).await.map_err(transport::failure) }).await?.into_parts();
        match head.headers.get("location").and_then(|location| location.to_str().ok()) {
            Some(next) if head.status.is_redirection() => {
                url = if next.starts_with('/') { origin + next } else { next.to_owned() }
                    .parse()
                    .context("bad redirect")?;
            }
            _ if head.status.is_success() => {
                while let Some(frame) =
                    within(IDLE_TIMEOUT, async { body.frame().await.transpose().map_err(transport::failure) }).await?
                {
                    frame.data_ref().map_or(Ok(()), |bytes| sink(bytes))?;
                }
                return Ok(());
            }
            _ => return Err(Error::failed(format!("the server answered {}", head.status))),
        }
    }
    Err(Error::failed("too many redirects"))
}

async fn config(origin: &str, trust: Trust<'_>) -> Result<kube::Config> {
    let mut config = kube::Config::new(origin.parse().context("not a URL")?);
    match trust {
        // Plain HTTP needs no CA certificates, and the host may have none installed.
        _ if origin.starts_with("http:") => config.root_cert = Some(Vec::new()),
        Trust::OwnHost => (config.root_cert, config.accept_invalid_certs) = (Some(Vec::new()), true),
        Trust::Internet => {
            // Go through a kubeconfig, because only kube's kubeconfig loader applies both HTTPS_PROXY and NO_PROXY.
            let kubeconfig = serde_json::json!({
                "current-context": "web",
                "contexts": [{"name": "web", "context": {"cluster": "web"}}],
                "clusters": [{"name": "web", "cluster": {"server": origin}}],
            });
            let kubeconfig = serde_json::from_value(kubeconfig).context("not a URL")?;
            config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.context("proxy")?;
        }
        Trust::Files(files) => {
            let ca_certificates = CertificateDer::pem_file_iter(&files.ca).context(files.ca.display())?;
            config.root_cert = Some(ca_certificates.flatten().map(|der| der.to_vec()).collect());
            config.auth_info.client_certificate = Some(files.certificate.display().to_string());
            config.auth_info.client_key = Some(files.key.display().to_string());
        }
    }
    Ok(config)
}

/// Returns the certificate that a server presents, and aborts the TLS handshake.
pub async fn served_certificate(address: SocketAddr) -> Option<Vec<u8>> {
    let recorder = Arc::new(CertificateRecorder::default());
    let builder = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = builder
        .with_safe_default_protocol_versions()
        .ok()?
        .dangerous()
        .with_custom_certificate_verifier(recorder.clone());
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config.with_no_client_auth()));
    let handshake =
        async { connector.connect(address.ip().into(), tokio::net::TcpStream::connect(address).await?).await };
    let _ = tokio::time::timeout(TIMEOUT, handshake).await;
    recorder.0.get().cloned()
}

/// A verifier that records the server's certificate and then rejects it.
#[derive(Debug, Default)]
struct CertificateRecorder(std::sync::OnceLock<Vec<u8>>);

type TlsResult<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for CertificateRecorder {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        let _ = self.0.set(certificate.to_vec());
        Err(rustls::CertificateError::ApplicationVerificationFailure.into())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        Err(rustls::CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        Err(rustls::CertificateError::BadSignature.into())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
