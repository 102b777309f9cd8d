//! Retries temporary failures, for a bounded time.

use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Request, Response, StatusCode};
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceExt};

use super::transport::{Transport, retry_after};
use crate::error::{Error, Result};

const INITIAL_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

pub struct RetryLayer {
    retry_timeout: Duration,
}

impl RetryLayer {
    /// No attempt starts once `retry_timeout` has run out.
    pub fn new(retry_timeout: Duration) -> Self {
        Self { retry_timeout }
    }
}

impl Layer<Transport> for RetryLayer {
    type Service = Retry;

    fn layer(&self, inner: Transport) -> Retry {
        Retry { inner, retry_timeout: self.retry_timeout }
    }
}

#[derive(Clone)]
pub struct Retry {
    inner: Transport,
    retry_timeout: Duration,
}

impl Service<Request<Bytes>> for Retry {
    type Response = Response<Bytes>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response<Bytes>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        let (inner, deadline) = (self.inner.clone(), Instant::now() + self.retry_timeout);
        Box::pin(async move {
            let (mut backoff, mut server_is_ready) = (INITIAL_BACKOFF, false);
            loop {
                let outcome = inner.clone().oneshot(request.clone()).await;
                let status = outcome.as_ref().map(Response::status);
                let is_temporary = match status {
                    // Retries Forbidden, which a starting API server returns until it has loaded its RBAC roles.
                    Ok(StatusCode::FORBIDDEN) => !server_is_ready,
                    Ok(status) => status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS,
                    Err(error) => !error.is_authentication(),
                };
                let delay = outcome.as_ref().ok().and_then(retry_after).unwrap_or_default().max(backoff);
                if !is_temporary || Instant::now() + delay > deadline {
                    return outcome;
                }
                if status == Ok(StatusCode::FORBIDDEN) {
                    let mut probe = Request::new(Bytes::new());
                    *probe.uri_mut() = http::Uri::from_static("/readyz");
                    server_is_ready = inner.clone().oneshot(probe).await.is_ok_and(|ready| ready.status().is_success());
                }
                if !server_is_ready || status != Ok(StatusCode::FORBIDDEN) {
                    sleep(delay).await;
                    backoff = MAX_BACKOFF.min(backoff * 2);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::api::Api;
    use crate::api::transport::refuse;
    use crate::model::ObjectRef;

    /// Counts the requests made to read a Node from a server that returns these statuses in order, and then repeats the
    /// last.
    async fn calls_made(statuses: &'static [u16]) -> usize {
        let calls = Arc::new(Mutex::new(0));
        let counter = calls.clone();
        let server = tower::service_fn(move |_| {
            let mut calls = counter.lock().unwrap();
            *calls += 1;
            let status = statuses.get(*calls - 1).or(statuses.last()).unwrap();
            std::future::ready(Ok(refuse(StatusCode::from_u16(*status).unwrap())))
        });
        let _ = Api::over(Transport::new(server), "fake").dry_run().require(&ObjectRef::node("a")).await;
        *calls.lock().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn not_found_and_unauthorized_are_not_retried() {
        assert_eq!(calls_made(&[404]).await, 1);
        assert_eq!(calls_made(&[401]).await, 1);
    }

    #[tokio::test(start_paused = true)]
    async fn forbidden_is_final_once_the_server_is_ready() {
        assert_eq!(calls_made(&[403, 200, 403]).await, 3);
        assert_eq!(calls_made(&[403, 500, 403, 500, 200]).await, 5);
    }

    #[tokio::test(start_paused = true)]
    async fn temporary_failures_are_retried_a_few_times() {
        assert_eq!(calls_made(&[503, 429, 200]).await, 3);
        assert_eq!(calls_made(&[503]).await, 5);
    }
}
