//! The fields of the CRI's messages that kubewinch uses, under their numbers in `runtime.v1`.

use std::collections::HashMap;

use prost::Message;

/// Any request or reply whose first field is an id.
#[derive(Clone, PartialEq, Message)]
pub struct ById {
    #[prost(string, tag = "1")]
    pub id: String,
    /// Only in `StopContainer`.
    #[prost(int64, tag = "2")]
    pub timeout_seconds: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct RuntimeVersion {
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub version: String,
}

/// The reply to `RuntimeConfig`.
#[derive(Clone, PartialEq, Message)]
pub struct RuntimeConfig {
    #[prost(message, optional, tag = "1")]
    pub linux: Option<LinuxRuntimeConfig>,
}

#[derive(Clone, PartialEq, Message)]
pub struct LinuxRuntimeConfig {
    /// 0 systemd, 1 cgroupfs.
    #[prost(int32, tag = "1")]
    pub cgroup_driver: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Filtered {
    #[prost(message, optional, tag = "1")]
    pub filter: Option<Filter>,
}

/// The filter of both `ListPodSandbox` and `ListContainers`. Set only the field for the request at hand, because each
/// field number has a different meaning in the other request.
#[derive(Clone, PartialEq, Message)]
pub struct Filter {
    #[prost(map = "string, string", tag = "3")]
    pub sandbox_labels: HashMap<String, String>,
    #[prost(map = "string, string", tag = "4")]
    pub container_labels: HashMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Sandbox>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Sandbox {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "3")]
    pub not_ready: bool,
    #[prost(int64, tag = "4")]
    pub created_nanos: i64,
    #[prost(map = "string, string", tag = "5")]
    pub labels: HashMap<String, String>,
    #[prost(map = "string, string", tag = "6")]
    pub annotations: HashMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Containers {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Container>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub sandbox_id: String,
    /// 0 created, 1 running, 2 exited, 3 unknown.
    #[prost(int32, tag = "6")]
    pub state: i32,
    #[prost(int64, tag = "7")]
    pub created_nanos: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct StatusRequest {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bool, tag = "2")]
    pub verbose: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct StatusReply {
    #[prost(message, optional, tag = "1")]
    pub status: Option<ContainerStatus>,
    /// The runtime's own details, as JSON under the key `info`. Only a verbose request gets them.
    #[prost(map = "string, string", tag = "2")]
    pub info: HashMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ContainerStatus {
    #[prost(int32, tag = "3")]
    pub state: i32,
    #[prost(int32, tag = "7")]
    pub exit_code: i32,
    #[prost(message, optional, tag = "8")]
    pub image: Option<ImageSpec>,
    #[prost(string, tag = "9")]
    pub image_ref: String,
    #[prost(string, tag = "10")]
    pub reason: String,
    #[prost(string, tag = "11")]
    pub message: String,
    #[prost(map = "string, string", tag = "12")]
    pub labels: HashMap<String, String>,
    #[prost(message, repeated, tag = "14")]
    pub mounts: Vec<MountedPath>,
    #[prost(string, tag = "15")]
    pub log_path: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct MountedPath {
    #[prost(string, tag = "2")]
    pub host_path: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageSpec {
    #[prost(string, tag = "1")]
    pub name: String,
    /// CRI-O verifies an image's signature by this name, and refuses to create a container without it.
    #[prost(string, tag = "18")]
    pub user_specified_image: String,
}

impl ImageSpec {
    pub fn named(image: &str) -> Self {
        Self { name: image.into(), user_specified_image: image.into() }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageRequest {
    #[prost(message, optional, tag = "1")]
    pub image: Option<ImageSpec>,
}

/// The reply to `ListImages`, and to `ImageStatus` with at most one item.
#[derive(Clone, PartialEq, Message)]
pub struct Images {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Image>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Image {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, repeated, tag = "2")]
    pub tags: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub digests: Vec<String>,
}

/// The reply to `ImageFsInfo`.
#[derive(Clone, PartialEq, Message)]
pub struct ImageFilesystems {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<FilesystemUsage>,
}

#[derive(Clone, PartialEq, Message)]
pub struct FilesystemUsage {
    #[prost(message, optional, tag = "2")]
    pub filesystem: Option<Filesystem>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Filesystem {
    #[prost(string, tag = "1")]
    pub mount_point: String,
}
