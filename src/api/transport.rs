//! The lowest layer of the API client: it sends one request and reads the whole response.
//!
//! Deadlines bound silence and not size, so that a slow link or server is waited for while it makes progress.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tower::util::BoxCloneService;
use tower::{ServiceExt, service_fn};

use super::tls_error;
use crate::error::{Error, Result, root_cause, within};

pub type Transport = BoxCloneService<Request<Bytes>, Response<Bytes>, Error>;

/// How long a server may take to begin its answer, and then to send each further [`MIN_PROGRESS_BYTES`].
pub const SILENCE: Duration = Duration::from_secs(25);
/// Less than this counts as silence, so that a server cannot hold a call open with a byte now and then.
const MIN_PROGRESS_BYTES: usize = 4 << 10;
/// The size limit for one answer. Lists are paged, so only /metrics comes near a tenth of it.
const MAX_ANSWER_BYTES: usize = 256 << 20;

/// Converts kube's error for a call that got no answer. One of our own, from a layer below, keeps its hint and reason.
pub fn failure(error: kube::Error) -> Error {
    if let kube::Error::Service(inner) = &error
        && let Some(own) = inner.downcast_ref::<Error>()
    {
        return own.clone();
    }
    tls_error::explain(Error::failed(root_cause(&error)), &error)
}

/// Sends a request, and waits for the head of the response.
pub async fn send(client: &kube::Client, request: Request<Body>) -> Result<Response<Body>> {
    within(SILENCE, async { client.send(request).await.map_err(failure) }).await
}

/// Passes a response's body to `sink`, chunk by chunk.
pub async fn read_body<B>(mut body: B, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()>
where
    B: hyper::body::Body<Data = Bytes, Error: std::error::Error> + Unpin,
{
    let (mut deadline, mut received) = (Instant::now() + SILENCE, 0);
    loop {
        let Ok(frame) = timeout_at(deadline, body.frame()).await else {
            return Err(Error::failed(format!("its answer has stalled: {received} bytes in {} s", SILENCE.as_secs())));
        };
        let Some(frame) = frame.transpose().map_err(|error| Error::failed(root_cause(&error)))? else { return Ok(()) };
        let bytes = frame.into_data().unwrap_or_default();
        sink(&bytes)?;
        received += bytes.len();
        if received >= MIN_PROGRESS_BYTES {
            (deadline, received) = (Instant::now() + SILENCE, 0);
        }
    }
}

pub fn over(client: kube::Client) -> Transport {
    Transport::new(service_fn(move |request: Request<Bytes>| {
        let client = client.clone();
        async move {
            let what = format!("{} {}", request.method(), request.uri().path());
            let response = send(&client, request.map(Into::into)).await;
            let ((head, body), mut whole) = (response?.into_parts(), Vec::new());
            let keep = |bytes: &[u8]| {
                whole.extend_from_slice(bytes);
                let too_large = || Error::failed(format!("its answer is larger than {} MiB", MAX_ANSWER_BYTES >> 20));
                if whole.len() > MAX_ANSWER_BYTES { Err(too_large()) } else { Ok(()) }
            };
            read_body(body, keep).await.map_err(|error| error.within(what))?;
            Ok(Response::from_parts(head, whole.into()))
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

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};
    use http_body::Frame;
    use http_body_util::StreamBody;
    use tokio::time::sleep;

    use super::*;
    use crate::api::Api;

    /// Reads from a server that waits before its answer, and before each of its 100 chunks. Also returns the seconds.
    async fn read_from(first_wait: u64, wait: u64, chunk_bytes: usize) -> (Result<String>, u64) {
        let server = service_fn(move |_| async move {
            sleep(Duration::from_secs(first_wait)).await;
            let chunk = move |_| async move {
                sleep(Duration::from_secs(wait)).await;
                Ok::<_, Error>(Frame::data(Bytes::from(vec![b'x'; chunk_bytes])))
            };
            Ok::<_, Error>(Response::new(StreamBody::new(stream::iter(0..100).then(chunk).boxed())))
        });
        let began = Instant::now();
        let outcome = Api::over_client(kube::Client::new(server, "default"), "fake").text("/metrics").await;
        (outcome, began.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_answer_is_waited_for_while_it_makes_progress() {
        assert_eq!(read_from(20, 10, 8000).await.0.unwrap().len(), 800_000);
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_that_is_silent_or_sends_a_byte_now_and_then_is_reported_in_30_s() {
        for (first_wait, cause) in [(3600, "no answer in 25 s"), (0, "its answer has stalled: 2 bytes in 25 s")] {
            let (outcome, seconds) = read_from(first_wait, 10, 1).await;
            assert!(outcome.unwrap_err().cause.ends_with(cause) && seconds < 30);
        }
    }
}
