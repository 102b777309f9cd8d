//! The API server that kubeadm talks to from its scratch root. It listens on loopback, answers reads from a fixed set
//! of objects, and records writes. Nothing reaches the cluster.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::api::transport::{answer, refuse};
use crate::error::{Context, Error, Result};
use crate::kubeadm::hex;
use crate::yaml;

#[derive(Clone)]
pub struct Write {
    pub method: Method,
    pub path: String,
    /// Null unless the body is JSON, as that of a patch is.
    pub body: Value,
}

struct State {
    /// A random start of every path. Other users of this host do not know it, and so cannot read the configuration.
    prefix: String,
    answers: BTreeMap<String, Value>,
    writes: Mutex<Vec<Write>>,
}

/// It stops when it is dropped.
pub struct ScratchApi {
    url: String,
    state: Arc<State>,
    _server: JoinSet<()>,
}

impl ScratchApi {
    /// `answers` has the response for each URL path.
    pub async fn start(answers: BTreeMap<String, Value>) -> Result<Self> {
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| Error::failed("the kernel gives no random numbers"))?;
        let state = Arc::new(State { prefix: format!("/{}", hex(&random)), answers, writes: Mutex::default() });
        let listener = TcpListener::bind("127.0.0.1:0").await.context("cannot listen on 127.0.0.1")?;
        let url = format!("http://{}{}", listener.local_addr().context("127.0.0.1")?, state.prefix);
        let mut server = JoinSet::new();
        server.spawn(serve(listener, state.clone()));
        Ok(Self { url, state, _server: server })
    }

    pub fn kubeconfig(&self) -> String {
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "scratch",
            "clusters": [{"name": "scratch", "cluster": {"server": self.url}}],
            "users": [{"name": "scratch", "user": {}}],
            "contexts": [{"name": "scratch", "context": {"cluster": "scratch", "user": "scratch"}}],
        });
        kubeconfig.to_string()
    }

    pub fn writes(&self) -> Vec<Write> {
        self.state.writes.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

async fn serve(listener: TcpListener, state: Arc<State>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let state = state.clone();
        let service = hyper::service::service_fn(move |request| {
            let state = state.clone();
            async move { Ok::<_, Infallible>(state.respond(request).await.map(Full::new)) }
        });
        connections.spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

impl State {
    async fn respond(&self, request: Request<Incoming>) -> Response<Bytes> {
        let (head, body) = request.into_parts();
        let Some(path) = head.uri.path().strip_prefix(&self.prefix) else { return refuse(StatusCode::FORBIDDEN) };
        let body = Limited::new(body, yaml::MAX_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let is_write = head.method != Method::GET && !path.ends_with("reviews");
        if is_write {
            let body = serde_json::from_slice(&body).unwrap_or_default();
            let write = Write { method: head.method.clone(), path: path.to_owned(), body };
            self.writes.lock().unwrap_or_else(PoisonError::into_inner).push(write);
        }
        let mut media_type = http::HeaderValue::from_static("application/json");
        let mut response = match self.answers.get(path) {
            // A new object may be sent as protobuf, so it is returned as it came.
            _ if is_write && [Method::POST, Method::PUT].contains(&head.method) => {
                media_type = head.headers.get(CONTENT_TYPE).cloned().unwrap_or(media_type);
                Response::new(body)
            }
            Some(object) => answer(StatusCode::OK, object),
            None => refuse(StatusCode::NOT_FOUND),
        };
        response.headers_mut().insert(CONTENT_TYPE, media_type);
        response
    }
}

#[cfg(test)]
#[tokio::test]
async fn only_a_client_that_has_the_kubeconfig_is_answered() {
    use crate::api::web::{Trust, get};
    let api = ScratchApi::start([("/version".into(), json!("here"))].into()).await.unwrap();
    assert_eq!(get(&format!("{}/version", api.url), Trust::OwnHost).await.unwrap(), "\"here\"");
    let guess = api.url.replace(&api.state.prefix, "/version");
    assert!(get(&guess, Trust::OwnHost).await.unwrap_err().cause.contains("403"));
}
