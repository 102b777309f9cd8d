//! The components' host-path volumes and their mounts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};

use super::Renderer;
use crate::kubeadm::cluster_config::HostPathMount;
use crate::kubeadm::release::Change;
use crate::model::{Component, paths};

const SYSTEM_CERTIFICATES: &str = "/etc/ssl/certs";
const FLEX_VOLUMES: &str = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec";

/// Directories that symlinks in the system's CA certificate store point into. Each is mounted if it exists.
pub const CA_FOLDERS: [&str; 6] = [
    "/etc/pki",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/ca-certificates",
    "/usr/share/ca-certificates",
    "/usr/local/share/ca-certificates",
];

fn folder(name: &str, path: &str, read_only: bool) -> HostPathMount {
    let path_type = "DirectoryOrCreate".into();
    HostPathMount { name: name.into(), host_path: path.into(), mount_path: path.into(), read_only, path_type }
}

fn kubeconfig(file: &str) -> HostPathMount {
    let path = format!("{}/{file}", paths::KUBERNETES);
    HostPathMount { path_type: "FileOrCreate".into(), ..folder("kubeconfig", &path, true) }
}

impl Renderer<'_> {
    /// The Pod's volumes, and the container's mounts.
    pub(super) fn volumes(&self, component: Component) -> (Vec<Value>, Vec<Value>) {
        let extras = self.config.extras(component).map(|extras| extras.extra_volumes.clone()).unwrap_or_default();
        let all = self.default_mounts(component).into_iter().chain(extras);
        let by_name: BTreeMap<String, HostPathMount> = all.map(|mount| (mount.name.clone(), mount)).collect();
        let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
        for (name, mount) in by_name {
            volumes.push(json!({"name": name, "hostPath": {"path": mount.host_path, "type": mount.path_type}}));
            let mut entry = json!({"name": name, "mountPath": mount.mount_path});
            if mount.read_only {
                entry["readOnly"] = true.into();
            }
            mounts.push(entry);
        }
        if component == Component::Etcd {
            // kubeadm lists the etcd-data mount before etcd-certs.
            mounts.reverse();
        }
        (volumes, mounts)
    }

    fn default_mounts(&self, component: Component) -> Vec<HostPathMount> {
        let mut mounts = match component {
            Component::Etcd => {
                let data = folder("etcd-data", &self.config.etcd.local.data_dir, false);
                return vec![data, folder("etcd-certs", &self.pki("etcd"), false)];
            }
            Component::Scheduler => return vec![kubeconfig("scheduler.conf")],
            Component::ApiServer | Component::StandIn => self.external_etcd_mounts(),
            Component::ControllerManager => vec![kubeconfig("controller-manager.conf")],
        };
        if component == Component::ControllerManager && !self.release.has(Change::NoFlexVolume) {
            let path = self.config.extra_arg(component, "flex-volume-plugin-dir").unwrap_or(FLEX_VOLUMES);
            mounts.push(folder("flexvolume-dir", path, false));
        }
        mounts.push(folder("k8s-certs", &self.config.certificates_dir, true));
        mounts.push(folder("ca-certs", SYSTEM_CERTIFICATES, true));
        for path in self.ca_folders().filter(|path| self.site.ca_folders.contains(*path)) {
            mounts.push(folder(&path[1..].replace('/', "-"), path, true));
        }
        mounts
    }

    fn ca_folders(&self) -> impl Iterator<Item = &str> {
        let narrow = self.release.has(Change::NarrowPkiMounts);
        CA_FOLDERS
            .into_iter()
            .filter(move |path| if narrow { *path != "/etc/pki" } else { !path.starts_with("/etc/pki/") })
    }

    fn external_etcd_mounts(&self) -> Vec<HostPathMount> {
        let Some(external) = &self.config.etcd.external else { return Vec::new() };
        let mounted: Vec<&str> =
            self.ca_folders().chain([SYSTEM_CERTIFICATES, &self.config.certificates_dir]).collect();
        let folders: BTreeSet<&str> = [&external.ca_file, &external.cert_file, &external.key_file]
            .into_iter()
            .filter_map(|file| Path::new(file).parent()?.to_str())
            .filter(|path| !path.is_empty() && !mounted.iter().any(|other| Path::new(path).starts_with(other)))
            .collect();
        let outermost =
            folders.iter().filter(|path| !folders.iter().any(|o| o != *path && Path::new(path).starts_with(o)));
        outermost.enumerate().map(|(index, path)| folder(&format!("etcd-certs-{index}"), path, true)).collect()
    }
}
