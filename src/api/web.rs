//! Plain GETs to servers other than the Kubernetes API.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Uri};

use super::connection::Connection;
use super::{proxy, transport};
use crate::error::{Context, Error, Result, within};
use crate::host::tls;
use crate::model::TlsFiles;

/// For a component on this host, which answers in milliseconds unless the host is starved of CPU.
const TIMEOUT: Duration = Duration::from_secs(10);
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

/// Fetches a short text.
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
        let client = connection(&origin, trust)?.client()?;
        let (head, body) = transport::send(&client, request.context("not a URL")?).await?.into_parts();
        match head.headers.get("location").and_then(|location| location.to_str().ok()) {
            Some(next) if head.status.is_redirection() => {
                url = if next.starts_with('/') { origin + next } else { next.to_owned() }
                    .parse()
                    .context("bad redirect")?;
            }
            _ if head.status.is_success() => return transport::read_body(body, sink).await,
            _ => return Err(Error::failed(format!("the server answered {}", head.status))),
        }
    }
    Err(Error::failed("too many redirects"))
}

fn connection(origin: &str, trust: Trust<'_>) -> Result<Connection> {
    let server: Uri = origin.parse().context("not a URL")?;
    let (tls, proxy) = match trust {
        // Plain HTTP needs no CA certificates, and the host may have none installed.
        _ if origin.starts_with("http:") => (tls::client_config(tls::Trust::Any, None)?, None),
        Trust::OwnHost => (tls::client_config(tls::Trust::Any, None)?, None),
        Trust::Internet => (tls::client_config(tls::Trust::SystemRoots, None)?, proxy::from_environment(&server)?),
        Trust::Files(files) => (tls::from_files(files)?, None),
    };
    Ok(Connection { proxy, ..Connection::new(server, tls) })
}

/// Returns the certificate that a server presents, and aborts the TLS handshake.
pub async fn served_certificate(address: SocketAddr) -> Option<Vec<u8>> {
    let recorded = Arc::new(OnceLock::new());
    let config = tls::client_config(tls::Trust::Record(recorded.clone()), None).ok()?;
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    let handshake =
        async { connector.connect(address.ip().into(), tokio::net::TcpStream::connect(address).await?).await };
    let _ = tokio::time::timeout(TIMEOUT, handshake).await;
    recorded.get().cloned()
}
