//! A minimal gRPC client for the container runtime and etcd, without generated code.

use std::time::Duration;

use http::uri::PathAndQuery;
use hyper_rustls::HttpsConnectorBuilder;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::error::{Context, Error, Reason, Result, root_cause, within};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The size limit for a reply. On a busy node, a list can exceed tonic's default of 4 MiB.
const MAX_REPLY_BYTES: usize = 64 << 20;

/// An empty message, for a request or reply whose fields are not used.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Nothing {}

#[derive(Clone)]
pub struct Client {
    grpc: Grpc<Channel>,
}

impl Client {
    /// Creates a client that connects at the first call, and reconnects after the server restarts.
    pub fn new(endpoint: Endpoint) -> Self {
        Self::over(endpoint.connect_timeout(CONNECT_TIMEOUT).connect_lazy())
    }

    pub fn with_tls(endpoint: Endpoint, tls: rustls::ClientConfig) -> Self {
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_only().enable_http2().build();
        Self::over(endpoint.connect_timeout(CONNECT_TIMEOUT).connect_with_connector_lazy(connector))
    }

    fn over(channel: Channel) -> Self {
        Self { grpc: Grpc::new(channel).max_decoding_message_size(MAX_REPLY_BYTES) }
    }

    pub async fn call<Q, A>(&self, method: &'static str, request: Q, timeout: Duration) -> Result<A>
    where
        Q: prost::Message + 'static,
        A: prost::Message + Default + 'static,
    {
        within(timeout, async {
            let mut stream = self.stream(method, request).await?;
            stream.message().await.map_err(failure)?.ok_or_else(|| Error::failed("the answer was empty"))
        })
        .await
    }

    pub async fn stream<Q, A>(&self, method: &'static str, request: Q) -> Result<Streaming<A>>
    where
        Q: prost::Message + 'static,
        A: prost::Message + Default + 'static,
    {
        let mut grpc = self.grpc.clone();
        grpc.ready().await.context("cannot connect")?;
        let call =
            grpc.server_streaming(Request::new(request), PathAndQuery::from_static(method), ProstCodec::default());
        Ok(call.await.map_err(failure)?.into_inner())
    }
}

pub fn failure(status: Status) -> Error {
    let error =
        Error::failed(std::error::Error::source(&status).map_or_else(|| status.message().to_owned(), root_cause));
    if status.code() == tonic::Code::Unimplemented { error.because(Reason::Unimplemented) } else { error }
}
