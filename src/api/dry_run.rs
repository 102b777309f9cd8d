//! The API client layer for dry runs. Reads go to the server. Writes go to an in-memory overlay that later reads see.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Method, Request, Response, StatusCode};
use serde_json::{Value, json};
use tower::{Layer, Service, ServiceExt};

use super::SELF_REVIEW;
use super::transport::{answer, refuse};
use crate::error::{Error, Result};
use crate::model::json::JsonExt;

/// Objects by URL path; `None` for a deleted one.
#[derive(Clone, Default)]
pub struct DryRunLayer(Arc<Mutex<HashMap<String, Option<Value>>>>);

impl DryRunLayer {
    fn overlay(&self) -> MutexGuard<'_, HashMap<String, Option<Value>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S> Layer<S> for DryRunLayer {
    type Service = DryRun<S>;

    fn layer(&self, inner: S) -> DryRun<S> {
        DryRun { inner, layer: self.clone() }
    }
}

#[derive(Clone)]
pub struct DryRun<S> {
    inner: S,
    layer: DryRunLayer,
}

impl<S> Service<Request<Bytes>> for DryRun<S>
where
    S: Service<Request<Bytes>, Response = Response<Bytes>, Error = Error, Future: Send> + Clone + Send + 'static,
{
    type Response = Response<Bytes>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Response<Bytes>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Bytes>) -> Self::Future {
        let Self { inner, layer } = self.clone();
        Box::pin(async move {
            let (method, mut path) = (request.method().clone(), request.uri().path().to_owned());
            let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
            if method == Method::POST {
                // A SelfSubjectReview goes to the server, because it stores nothing although it is a POST.
                if path == SELF_REVIEW {
                    return inner.oneshot(request).await;
                }
                path = format!("{path}/{}", body.text("/metadata/name"));
            }
            let known = layer.overlay().get(&path).cloned();
            let current = match known {
                Some(current) => current,
                None if method == Method::GET => return inner.oneshot(request).await,
                None => {
                    let read = Request::get(&path).body(Bytes::new()).map_err(Error::failed)?;
                    match inner.oneshot(read).await? {
                        found if found.status().is_success() => serde_json::from_slice(found.body()).ok(),
                        absent if absent.status() == StatusCode::NOT_FOUND => None,
                        refused => return Ok(refused),
                    }
                }
            };
            let stored = match (method, current) {
                (Method::POST, None) | (Method::PUT, Some(_)) => Some(body),
                (Method::POST, Some(_)) => return Ok(refuse(StatusCode::CONFLICT)),
                (_, None) => return Ok(refuse(StatusCode::NOT_FOUND)),
                (Method::DELETE, Some(_)) => None,
                (Method::PATCH, Some(mut object)) => {
                    json_patch::merge(&mut object, &body);
                    Some(object)
                }
                (_, unchanged) => unchanged,
            };
            let response = answer(StatusCode::OK, stored.as_ref().unwrap_or(&json!({"kind": "Status"})));
            layer.overlay().insert(path, stored);
            Ok(response)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::api::fake::FakeServer;
    use crate::api::{WriteMode, Written};
    use crate::model::ObjectRef;

    #[tokio::test]
    async fn writes_are_seen_by_later_reads_and_never_by_the_server() {
        let object = |name| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}});
        let server = FakeServer::holding([object("old")]);
        let api = server.api().dry_run();

        api.create(&object("new"), WriteMode::Store).await.unwrap();
        assert_eq!(api.create(&object("old"), WriteMode::Store).await.unwrap(), Written::Stale);
        let old = api.require(&ObjectRef::node("old")).await.unwrap();
        api.patch(&old, &json!({"spec": {"unschedulable": true}}), WriteMode::Store).await.unwrap();
        assert_eq!(api.require(&ObjectRef::node("old")).await.unwrap()["spec"]["unschedulable"], true);
        assert_eq!(api.require(&ObjectRef::node("new")).await.unwrap(), object("new"));
        api.all::<k8s_openapi::api::core::v1::Node>().delete("old", &Default::default()).await.unwrap();
        assert_eq!(api.require(&ObjectRef::node("old")).await.unwrap_err().cause, "Node old was not found");

        assert_eq!(server.writes(), 0);
    }
}
