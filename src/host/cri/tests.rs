//! Calls a runtime on a Unix socket that behaves as CRI-O does. It reads and writes fields by their numbers in the CRI's
//! api.proto, and shares no message type with the client.

use std::convert::Infallible;
use std::os::unix::process::ExitStatusExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use rustix::process::{Pid, Signal, kill_process};
use tonic::Code;

use super::{ImageCommand, Runtime};
use crate::error::Result;

type Reply = std::result::Result<Vec<u8>, Code>;

fn nested(number: u32, content: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut bytes);
    encode_varint(content.len() as u64, &mut bytes);
    [&bytes, content].concat()
}

fn integer(number: u32, value: u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(number, WireType::Varint, &mut bytes);
    [bytes, vec![value]].concat()
}

/// The string at a path of field numbers. It is empty if a field is missing.
fn text(mut message: &[u8], path: &[u32]) -> String {
    let Some((wanted, rest)) = path.split_first() else { return String::from_utf8(message.to_vec()).unwrap() };
    while !message.is_empty() {
        let ((number, kind), value) = (decode_key(&mut message).unwrap(), decode_varint(&mut message).unwrap());
        let length = if kind == WireType::LengthDelimited { value as usize } else { 0 };
        if number == *wanted {
            return text(&message[..length], rest);
        }
        message.advance(length);
    }
    String::new()
}

/// Serves `answer`, which gets a method's name and its request.
fn serve(answer: impl Fn(&str, &[u8]) -> Reply + Send + Sync + 'static) -> (Runtime, tempfile::TempDir) {
    let (folder, answer) = (tempfile::tempdir().unwrap(), Arc::new(answer));
    let socket = folder.path().join("cri.sock");
    let listener = tokio::net::UnixListener::bind(&socket).unwrap();
    let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let answer = answer.clone();
        async move {
            let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
            let reply = answer(&method, &request.into_body().collect().await.unwrap().to_bytes()[5..]);
            let code = *reply.as_ref().err().unwrap_or(&Code::Ok) as i32;
            let framed =
                reply.map(|bytes| Bytes::from([&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat()));
            let trailers = [(http::HeaderName::from_static("grpc-status"), code.into())].into_iter().collect();
            let frames = framed.map(Frame::data).into_iter().chain([Frame::trailers(trailers)]);
            let body = StreamBody::new(futures::stream::iter(frames.map(Ok::<_, Infallible>)));
            http::Response::builder().header("content-type", "application/grpc").body(body)
        }
    });
    tokio::spawn(async move {
        let connection = TokioIo::new(listener.accept().await.unwrap().0);
        hyper::server::conn::http2::Builder::new(TokioExecutor::new()).serve_connection(connection, service).await
    });
    (Runtime::at(&format!("unix://{}", socket.display())).unwrap(), folder)
}

/// Runs a command, and returns the requests `RunPodSandbox` and `CreateContainer`.
async fn run_requests(runtime_config: Reply, uses_systemd: bool) -> Result<[Vec<u8>; 2]> {
    const CONTAINER_EXITED: u8 = 2;
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    let (runtime, folder) = serve(move |method, request| match method {
        "RuntimeConfig" => runtime_config.clone(),
        "RunPodSandbox" | "CreateContainer" => {
            seen.lock().unwrap().push(request.to_vec());
            Ok(nested(1, b"id"))
        }
        "ContainerStatus" => Ok(nested(1, &integer(3, CONTAINER_EXITED))),
        _ => Ok(Vec::new()),
    });
    let command = ImageCommand { image: "r.example/etcd:1", command: vec!["a".into()], mounts: vec![], uses_systemd };
    runtime.run_logging_to(folder.path(), &command, Duration::from_secs(60)).await?;
    Ok(requests.lock().unwrap().clone().try_into().unwrap())
}

#[tokio::test]
async fn a_container_names_its_image_as_the_user_specified_it() {
    let [_, container] = run_requests(Err(Code::Unimplemented), true).await.unwrap();
    assert_eq!([text(&container, &[2, 2, 1]), text(&container, &[2, 2, 18])], ["r.example/etcd:1"; 2]);
}

#[tokio::test]
async fn the_cgroup_driver_is_the_runtimes_and_the_kubelets_only_if_the_runtime_lacks_the_call() {
    // SYSTEMD is 0, so it is not on the wire.
    let (systemd, cgroupfs) = (Ok(nested(1, &[])), Ok(nested(1, &integer(1, 1))));
    for (runtime_config, kubelet_says_systemd, is_slice) in [
        (systemd, false, true),
        (cgroupfs, true, false),
        (Err(Code::Unimplemented), true, true),
        (Err(Code::Unimplemented), false, false),
    ] {
        let [sandbox, _] = run_requests(runtime_config, kubelet_says_systemd).await.unwrap();
        assert_eq!(text(&sandbox, &[1, 8, 1]).ends_with(".slice"), is_slice);
    }
    assert!(run_requests(Err(Code::Unavailable), true).await.is_err());
}

#[tokio::test]
async fn the_sandbox_and_the_container_have_the_selinux_type_that_may_use_host_files() {
    let [sandbox, container] = run_requests(Err(Code::Unimplemented), true).await.unwrap();
    assert_eq!([text(&sandbox, &[1, 8, 2, 2, 3]), text(&container, &[2, 15, 2, 4, 3])], ["spc_t"; 2]);
}

/// Stops a `sleep` as if it were a container, and returns the signal that ended it.
async fn ending_signal(is_in_container: bool, grace: Duration) -> Option<Signal> {
    let mut process = std::process::Command::new("sleep").arg("60").spawn().unwrap();
    let pid = Pid::from_child(&process);
    let (runtime, _folder) = serve(move |method, request| match method {
        "ContainerStatus" if request.ends_with(&integer(2, 1)) => {
            let info = serde_json::json!({"pid": pid.as_raw_nonzero()}).to_string();
            Ok(nested(2, &[nested(1, b"info"), nested(2, info.as_bytes())].concat()))
        }
        "StopContainer" => kill_process(pid, Signal::TERM).map(|()| Vec::new()).map_err(|_| Code::Internal),
        _ => Ok(Vec::new()),
    });
    // A container's cgroup has its id in its name.
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap();
    let id = if is_in_container { cgroups.lines().next().unwrap() } else { "another-container" };
    runtime.stop_container(id, grace).await.unwrap();
    Signal::from_named_raw(process.wait().unwrap().signal()?)
}

#[tokio::test]
async fn a_stop_with_no_grace_period_kills_before_the_runtime_can_send_sigterm() {
    assert_eq!(ending_signal(true, Duration::ZERO).await, Some(Signal::KILL));
    assert_eq!(ending_signal(true, Duration::from_secs(2)).await, Some(Signal::TERM));
}

#[tokio::test]
async fn a_process_outside_the_containers_cgroup_is_left_to_the_runtime() {
    assert_eq!(ending_signal(false, Duration::ZERO).await, Some(Signal::TERM));
}
