//! The lowest layer of the API client: it sends one request and reads the whole response.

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
    // Turns off kube's own retries, which can make one call take minutes.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    kube::Client::try_from(config).map_err(failure)
}

pub fn over(client: kube::Client) -> Transport {
    Transport::new(service_fn(move |request: Request<Bytes>| {
        let client = client.clone();
        async move {
            let (head, body) = client.send(request.map(Into::into)).await.map_err(failure)?.into_parts();
            Ok(Response::from_parts(head, body.collect_bytes().await.map_err(failure)?))
        }
    }))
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

/// Builds a response that no server sent.
pub fn answer(status: StatusCode, body: &Value) -> Response<Bytes> {
    let mut response = Response::new(body.to_string().into());
    *response.status_mut() = status;
    response
}

/// The delay that a response's `Retry-After` header asks for.
pub fn retry_after(response: &Response<Bytes>) -> Option<Duration> {
    response.headers().get("retry-after")?.to_str().ok()?.parse::<u32>().ok().map(u64::from).map(Duration::from_secs)
}

pub fn refuse(status: StatusCode) -> Response<Bytes> {
    let reason = status.canonical_reason().unwrap_or_default();
    answer(
        status,
        &json!({"kind": "Status", "code": status.as_u16(), "reason": reason.replace(' ', ""), "message": reason}),
    )
}
