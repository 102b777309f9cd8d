//! The bottom of the stack: one request in, one whole response out.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use serde_json::{Value, json};
use tower::util::BoxCloneService;
use tower::{ServiceExt, service_fn};

use crate::error::{Error, Result, root_cause};

pub type Transport = BoxCloneService<Request<Bytes>, Response<Bytes>, Error>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub fn failure(error: kube::Error) -> Error {
    Error::failed(root_cause(&error))
}

pub fn client(mut config: kube::Config) -> Result<kube::Client> {
    // kube's own retries can hide minutes inside one call.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    kube::Client::try_from(config).map_err(failure)
}

pub fn connect(config: kube::Config) -> Result<Transport> {
    let client = client(config)?;
    Ok(Transport::new(service_fn(move |request: Request<Bytes>| {
        let client = client.clone();
        async move {
            let (head, body) = client.send(request.map(Into::into)).await.map_err(failure)?.into_parts();
            Ok(Response::from_parts(head, body.collect_bytes().await.map_err(failure)?))
        }
    })))
}

/// Uses the second transport whenever the first cannot connect or is not serving.
pub fn fall_back(first: Transport, second: Transport) -> Transport {
    const FIRST_TIMEOUT: Duration = Duration::from_secs(4);
    Transport::new(service_fn(move |request: Request<Bytes>| {
        let (first, second) = (first.clone(), second.clone());
        async move {
            match tokio::time::timeout(FIRST_TIMEOUT, first.oneshot(request.clone())).await {
                Ok(Ok(response)) if !response.status().is_server_error() => Ok(response),
                _ => second.oneshot(request).await,
            }
        }
    }))
}

/// An answer made up on this side of the wire.
pub fn answer(status: StatusCode, body: &Value) -> Response<Bytes> {
    let mut response = Response::new(body.to_string().into());
    *response.status_mut() = status;
    response
}

pub fn refuse(status: StatusCode) -> Response<Bytes> {
    answer(status, &json!({"kind": "Status", "message": status.canonical_reason()}))
}
