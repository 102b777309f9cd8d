//! Reading a static pod's manifest.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde_json::Value;

use super::shape::flag_values;
use crate::error::{Error, Result};
use crate::model::json::JsonExt;
use crate::model::{Component, INTERIM_MARKER, Image, Version};
use crate::yaml;

pub const ENDPOINT_ANNOTATION: &str = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint";
pub const ETCD_URLS_ANNOTATION: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";

#[derive(Clone, Debug)]
pub struct Manifest {
    pub component: Component,
    /// The Pod, without the [`INTERIM_MARKER`] annotation.
    pub pod: Value,
    /// The value of the [`INTERIM_MARKER`] annotation, if the file has one.
    pub marker: Option<String>,
}

impl Manifest {
    pub fn parse(component: Component, text: &str) -> Result<Self> {
        let path = component.manifest();
        let mut pod = yaml::parse(text, &path.to_string_lossy())?;
        let marker = pod.drop_key("/metadata/annotations", INTERIM_MARKER).map(|marker| marker.text("").to_owned());
        let manifest = Self { component, pod, marker };
        if manifest.pod["kind"] != "Pod" || manifest.image().is_empty() {
            return Err(Error::invalid(format!("{} is not a Pod with a container named {component}", path.display()))
                .hint("restore the manifest from a backup or from another control plane"));
        }
        Ok(manifest)
    }

    pub fn of(component: Component, pod: Value) -> Self {
        Self { component, pod, marker: None }
    }

    /// The JSON pointer of the component's own container, among any sidecars.
    pub fn container_pointer(&self) -> String {
        let containers = self.pod.items("/spec/containers");
        let index = containers.iter().position(|container| container["name"] == self.component.name());
        format!("/spec/containers/{}", index.unwrap_or(containers.len()))
    }

    pub fn container(&self) -> &Value {
        self.pod.pointer(&self.container_pointer()).unwrap_or(&Value::Null)
    }

    pub fn image(&self) -> &str {
        self.container().text("/image")
    }

    pub fn version(&self) -> Option<Version> {
        Image::parse(self.image()).version()
    }

    pub fn flags(&self) -> Vec<(String, String)> {
        container_flags(self.container())
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        self.flags().into_iter().rfind(|(known, _)| known == name).map(|(_, value)| value)
    }

    /// Maps a path inside the container to the host, through the Pod's hostPath volumes.
    pub fn host_path(&self, inside: &str) -> Option<PathBuf> {
        let inside = std::path::Path::new(inside);
        let mounts = self.container().items("/volumeMounts").iter();
        let mount = mounts
            .filter(|mount| inside.starts_with(mount.text("/mountPath")))
            .max_by_key(|mount| mount.text("/mountPath").len())?;
        let volume = self.pod.items("/spec/volumes").iter().find(|volume| volume["name"] == mount["name"])?;
        let rest = inside.strip_prefix(mount.text("/mountPath")).ok()?;
        Some(PathBuf::from(volume["hostPath"]["path"].as_str()?).join(rest).components().collect())
    }

    /// Returns the API server's advertise address and port, from kubeadm's annotation or else from its flags.
    pub fn advertised(&self) -> Option<SocketAddr> {
        self.pod["metadata"]["annotations"][ENDPOINT_ANNOTATION]
            .text("")
            .parse()
            .ok()
            .or_else(|| Some(SocketAddr::new(self.flag("advertise-address")?.parse().ok()?, self.listener()?.port())))
    }

    /// Returns the address at which the component can be reached from its own host, or `None` if it does not listen.
    pub fn listener(&self) -> Option<SocketAddr> {
        let default_port = match self.component {
            Component::Etcd => return self.etcd_url()?.split_once("://")?.1.parse().ok(),
            Component::ApiServer => 6443,
            Component::ControllerManager => 10257,
            Component::Scheduler => 10259,
        };
        let port = self.flag("secure-port").map_or(Some(default_port), |port| port.parse().ok())?;
        let bound = self.flag("bind-address").and_then(|address| address.parse::<IpAddr>().ok());
        let address = bound.filter(|address| !address.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into());
        (port != 0).then_some(SocketAddr::new(address, port))
    }

    /// Where etcd keeps its data on the host.
    pub fn data_folder(&self) -> Option<PathBuf> {
        self.host_path(&self.flag("data-dir")?)
    }

    /// Returns the first of etcd's `--listen-client-urls`, with a wildcard address replaced by loopback.
    pub fn etcd_url(&self) -> Option<String> {
        let urls = self.flag("listen-client-urls")?;
        Some(urls.split(',').next()?.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:"))
    }
}

pub fn container_flags(container: &Value) -> Vec<(String, String)> {
    flag_values(container.items("/command").iter().chain(container.items("/args")).map(|word| word.text("")))
}

/// Every image that a Pod, or a Pod template, needs.
pub fn images(pod: &Value) -> impl Iterator<Item = &str> {
    pod.items("/spec/initContainers").iter().chain(pod.items("/spec/containers")).map(|c| c.text("/image"))
}

/// Returns the container's `*_proxy` environment variables, which kubeadm copied from the shell that it ran in.
pub fn proxy_variables(container: &Value) -> Vec<Value> {
    let is_proxy = |variable: &&Value| variable.text("/name").to_lowercase().ends_with("_proxy");
    container.items("/env").iter().filter(is_proxy).cloned().collect()
}
