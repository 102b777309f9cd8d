//! Builds kube's client on our own TLS settings, proxy choice and exec plugin, since kube's are stricter than kubectl's.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::header::{AUTHORIZATION, HeaderValue};
use http::{Request, StatusCode, Uri};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::client::{Body, ConfigExt};
use kube::config::AuthInfo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

use super::exec_plugin::ExecPlugin;
use crate::error::{Context, Error, Result};
use crate::host::Disk;

/// For TCP alone. The TLS handshake counts toward the time that a call waits for its answer.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// All that is needed to call one server.
#[derive(Clone)]
pub struct Connection {
    pub server: Uri,
    pub tls: ClientConfig,
    /// The name that the server's certificate must have, if it is not the host in `server`.
    pub tls_server_name: Option<String>,
    pub proxy: Option<Uri>,
    /// Tokens, passwords and impersonation, which kube adds to each request.
    pub user: AuthInfo,
    /// A file with a token that may be rotated. While it cannot be read, the token in `user` is sent.
    pub token_file: Option<PathBuf>,
    pub exec_plugin: Option<Arc<ExecPlugin>>,
}

impl Connection {
    pub fn client(&self) -> Result<kube::Client> {
        let mut https = HttpsConnectorBuilder::new().with_tls_config(self.tls.clone()).https_or_http();
        if let Some(name) = self.tls_server_name.clone() {
            let name = name.try_into().context("tls-server-name")?;
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let (proxy, tls) = (self.proxy.clone(), self.tls.clone());
        let dialer = service_fn(move |server| dial(server, proxy.clone(), tls.clone()));
        let http = Client::builder(TokioExecutor::new()).build(https.enable_http1().wrap_connector(dialer));

        let (plugin, token_file) = (self.exec_plugin.clone(), self.token_file.clone());
        let send = service_fn(move |mut request: Request<Body>| {
            let (http, plugin) = (http.clone(), plugin.clone());
            let token = token_file.as_deref().and_then(|path| read_token(path).ok());
            async move {
                if let Some(token) = token {
                    request.headers_mut().insert(AUTHORIZATION, HeaderValue::try_from(format!("Bearer {token}"))?);
                }
                if let Some(plugin) = &plugin {
                    request.headers_mut().extend(plugin.authorization().await?.map(|value| (AUTHORIZATION, value)));
                }
                let response = http.request(request).await?;
                if let Some(plugin) = plugin.filter(|_| response.status() == StatusCode::UNAUTHORIZED) {
                    plugin.forget().await;
                }
                Ok::<_, BoxError>(response)
            }
        });
        let mut config = kube::Config::new(self.server.clone());
        config.auth_info = self.user.clone();
        // kube's error is left out, because it can quote the credential.
        let unusable = |_| Error::failed("its user's token, password or auth-provider cannot be used");
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer().map_err(unusable)?)
            .layer(config.extra_headers_layer().map_err(unusable)?)
            .service(send);
        Ok(kube::Client::new(service, "default"))
    }
}

/// Reads a token file. kube's own reader would keep a final newline, which kubectl drops.
pub fn read_token(path: &Path) -> Result<String> {
    let token = Disk::system().require(path)?.trim().to_owned();
    crate::redact::remember_secret(&token);
    if token.is_empty() { Err(Error::failed(format!("{} is empty", path.display()))) } else { Ok(token) }
}

/// Opens a stream to the server, directly or through a proxy.
async fn dial(
    server: Uri,
    proxy: Option<Uri>,
    tls: ClientConfig,
) -> Result<MaybeHttpsStream<TokioIo<TcpStream>>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let Some(proxy) = proxy else { return Ok(MaybeHttpsStream::Http(tcp.oneshot(server).await?)) };

    let authority = proxy.authority().map_or("", |authority| authority.as_str());
    let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let [user, password] =
        [user, password].map(|part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned());
    let stream: Result<_, BoxError> = if matches!(proxy.scheme_str(), Some("socks5" | "socks5h")) {
        let socks = SocksV5::new(proxy.clone(), tcp);
        let socks = if login.is_empty() { socks } else { socks.with_auth(user, password) };
        socks.oneshot(server).await.map(MaybeHttpsStream::Http).map_err(Into::into)
    } else {
        let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        let mut tunnel = Tunnel::new(proxy.clone(), https.wrap_connector(tcp));
        if !login.is_empty() {
            let basic = BASE64.encode(format!("{user}:{password}"));
            tunnel = tunnel.with_auth(HeaderValue::try_from(format!("Basic {basic}"))?);
        }
        tunnel.oneshot(server).await.map_err(Into::into)
    };
    stream.map_err(|error| format!("the proxy {address}: {}", crate::error::root_cause(&*error)).into())
}
