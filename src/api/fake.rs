//! An API server in memory, for unit tests.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use serde_json::Value;

use super::Api;
use super::transport::{Transport, answer, refuse};
use crate::model::ObjectRef;

#[derive(Clone, Default)]
pub struct FakeServer(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Value>,
    writes: usize,
}

impl FakeServer {
    pub fn holding(objects: impl IntoIterator<Item = Value>) -> Self {
        let objects = objects.into_iter().map(|object| (ObjectRef::of(&object).path(), object)).collect();
        Self(Arc::new(Mutex::new(State { objects, writes: 0 })))
    }

    pub fn api(&self) -> Api {
        let server = self.clone();
        let service = tower::service_fn(move |request| std::future::ready(Ok(server.serve(&request))));
        Api::over(Transport::new(service), "fake")
    }

    pub fn object(&self, object: &ObjectRef) -> Option<Value> {
        self.0.lock().unwrap().objects.get(&object.path()).cloned()
    }

    pub fn writes(&self) -> usize {
        self.0.lock().unwrap().writes
    }

    fn serve(&self, request: &Request<Bytes>) -> Response<Bytes> {
        let mut state = self.0.lock().unwrap();
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let path =
            if request.method() == Method::POST { ObjectRef::of(&body).path() } else { request.uri().path().into() };
        state.writes += usize::from(request.method() != Method::GET);
        let stored = match (request.method().clone(), state.objects.get(&path).cloned()) {
            (Method::POST, None) => body,
            (Method::POST, Some(_)) => return refuse(StatusCode::CONFLICT),
            (_, None) => return refuse(StatusCode::NOT_FOUND),
            (Method::DELETE, Some(_)) => return answer(StatusCode::OK, &state.objects.remove(&path).unwrap()),
            (Method::PATCH, Some(mut object)) => {
                json_patch::merge(&mut object, &body);
                object
            }
            (_, Some(object)) => object,
        };
        state.objects.insert(path, stored.clone());
        answer(StatusCode::OK, &stored)
    }
}
