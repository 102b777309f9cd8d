//! Reads facts about the node that this process runs on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use tokio::time::Instant;

use super::{Etcd, HealthProblem, Kubelet, Node, System, identity, known, probe};
use crate::api::kubeconfig::{Document, KubeconfigRef};
use crate::error::Result;
use crate::host::cri::Runtime;
use crate::host::{Disk, etcd, system};
use crate::kubeadm::manifest::Manifest;
use crate::kubeadm::render::CA_FOLDERS;
use crate::model::{Component, EtcdAccess, Sandbox, TlsFiles, paths};
use crate::pki;

/// Reads the facts that need neither the API nor the container runtime.
pub async fn read(disk: &Disk) -> Result<Node> {
    let unit = system::kubelet_unit().await;
    let mut node = Node { control_plane: disk.exists(Component::ApiServer.manifest()), ..Node::default() };
    let kubelet_files =
        [paths::KUBELET_CONFIG, paths::KUBELET_INSTANCE_CONFIG, paths::KUBELET_FLAGS].map(PathBuf::from);
    let manifests = Component::ALL.map(Component::manifest);
    for path in kubelet_files.iter().chain(&manifests).chain(&disk.list(paths::RECORDS)?).chain(&unit.environment_files)
    {
        node.files.extend(disk.read(path)?.map(|text| (path.clone(), text)));
    }
    for path in disk.list(paths::MANIFESTS)? {
        // Reads the same files as the kubelet, which loads all but hidden ones and skips those that it cannot read.
        if path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
            && let Ok(Some(text)) = disk.read(&path)
        {
            node.files.insert(path, text);
        }
    }
    let folder = certificates_folder(&node);
    let kubeconfig = Path::new(paths::KUBELET_CONF);
    let binary = system::kubelet_binary(&unit.settings);
    node.kubelet = Kubelet {
        running: unit.running,
        unit_settings: unit.settings.clone(),
        environment_files: unit.environment_files,
        // Skips `kubelet --version` if the installed binary is the running one, because that call takes as long as all
        // the rest of planning.
        installed: match unit.executable {
            Some(file) if file == Path::new(binary) => None,
            _ => system::installed_kubelet(binary).await.and_then(|version| version.parse().ok()),
        },
        reported: None,
        server: Document::parse(kubeconfig, &disk.require(kubeconfig)?)?.get("cluster", "server").to_owned(),
        credential: pki::kubelet_credential(disk, &folder)?,
    };
    if node.control_plane {
        node.certificates = pki::inventory(disk, &folder, node.file(Component::Etcd.manifest()).is_some())?;
    }
    node.cri_socket = identity::cri_socket(&node);
    node.name = identity::local_name(&node);
    Ok(node)
}

fn certificates_folder(node: &Node) -> PathBuf {
    let cert = node.manifest(Component::ApiServer).ok().and_then(|api| api.host_path(&api.flag("tls-cert-file")?));
    cert.filter(|file| file.ends_with("apiserver.crt"))
        .and_then(|file| Some(file.parent()?.to_owned()))
        .unwrap_or(paths::PKI.into())
}

/// The inputs of [`examine`].
pub struct ExamineOptions<'a> {
    pub kubeconfig: &'a KubeconfigRef,
    pub backup_folder: &'a Path,
    /// Extra paths to check for existence. Those that do not exist are added to `Node::missing`.
    pub paths: Vec<PathBuf>,
}

/// Adds the facts that come from the container runtime, the components' health checks and etcd.
pub async fn examine(node: &mut Node, disk: &Disk, options: ExamineOptions<'_>) -> Result<()> {
    let runtime = Runtime::at(&node.cri_socket)?;
    let (system, health_problems, etcd) = tokio::join!(
        system_of(node, disk, &runtime, options.backup_folder),
        health_problems(node, &runtime, options.kubeconfig),
        etcd_of(node),
    );
    (node.system, node.health_problems, node.etcd) = (system, health_problems, etcd);
    node.missing =
        CA_FOLDERS.iter().map(PathBuf::from).chain(options.paths).filter(|path| !disk.exists(path)).collect();
    Ok(())
}

async fn system_of(node: &Node, disk: &Disk, runtime: &Runtime, backup_folder: &Path) -> System {
    let (described, has_runtime_config, images, resolved_is_active) = tokio::join!(
        runtime.describe(),
        runtime.has_runtime_config(),
        runtime.images(),
        system::is_active("systemd-resolved")
    );
    let advertised =
        node.manifest(Component::ApiServer).ok().and_then(|api| api.advertised()).map(|endpoint| endpoint.ip());
    let folders = [backup_folder, Path::new(paths::STATE), Path::new(paths::KUBERNETES), Path::new("/var/lib/kubelet")];
    let kubeadm_tmp = disk.list(Path::new(paths::KUBERNETES).join("tmp")).unwrap_or_default();
    System {
        runtime_fault: described.as_ref().err().map(|error| error.cause.clone()),
        runtime: described.unwrap_or_default(),
        has_runtime_config,
        images: images.unwrap_or_default().into_iter().collect(),
        cgroup_v2: disk.exists("/sys/fs/cgroup/cgroup.controllers"),
        resolved_is_active,
        missing_address: advertised.filter(|address| !system::has_address(*address)),
        clock_offset_seconds: node.system.clock_offset_seconds,
        free_bytes: folders
            .into_iter()
            .filter_map(|folder| Some((folder.to_owned(), disk.free_bytes(folder)?)))
            .collect(),
        kubeadm_backups: kubeadm_tmp
            .iter()
            .filter(|path| path.to_string_lossy().contains("kubeadm-backup-etcd"))
            .count(),
    }
}

async fn health_problems(
    node: &Node,
    runtime: &Runtime,
    kubeconfig: &KubeconfigRef,
) -> BTreeMap<Component, HealthProblem> {
    let examine = async |manifest: Manifest| {
        let sandboxes = runtime.sandboxes(manifest.component, &node.name).await.ok()?;
        let problem = match sandboxes.iter().rev().find_map(Sandbox::running) {
            None => HealthProblem::Unhealthy("its container is not running".into()),
            Some(container) if !runtime.runs_image(&container.id, manifest.image()).await.ok()? => {
                HealthProblem::OtherImage
            }
            Some(_) => HealthProblem::Unhealthy(probe::health(&manifest, kubeconfig).await.err()?.cause),
        };
        Some((manifest.component, problem))
    };
    let manifests = Component::ALL.into_iter().filter_map(|component| node.manifest(component).ok());
    join_all(manifests.map(examine)).await.into_iter().flatten().collect()
}

async fn etcd_of(node: &Node) -> Option<Etcd> {
    let Ok(manifest) = node.manifest(Component::Etcd) else {
        return Some(external_etcd(&node.manifest(Component::ApiServer).ok()?).await);
    };
    let (name, url) = (manifest.flag("name").unwrap_or_else(|| "default".into()), manifest.etcd_url()?);
    let mut access = EtcdAccess { name, url, tls: probe::etcd_client(&manifest), peers: Vec::new(), version: None };
    let timed_read = async {
        let began = Instant::now();
        probe::health(&manifest, &KubeconfigRef::default()).await.map_or(0, |()| began.elapsed().as_millis() as u64)
    };
    let (members, read_millis) = tokio::join!(etcd::members(&access), timed_read);
    for member in members.iter().flatten() {
        if access.is_local(member) {
            access.version = member.status.as_ref().ok().map(|status| status.version.clone());
        } else {
            access.peers.push(member.url.clone());
        }
    }
    Some(Etcd { local: Some(access), members: known(members), read_millis })
}

/// Reads the status of an external etcd's members, using the API server's etcd URLs and client certificate.
async fn external_etcd(api_server: &Manifest) -> Etcd {
    let file = |flag| api_server.flag(flag).and_then(|file| api_server.host_path(&file)).unwrap_or_default();
    let tls = TlsFiles { ca: file("etcd-cafile"), certificate: file("etcd-certfile"), key: file("etcd-keyfile") };
    let urls = api_server.flag("etcd-servers").unwrap_or_default();
    Etcd {
        local: None,
        members: Ok(join_all(urls.split(',').map(|url| etcd::member_at(url, &tls))).await),
        read_millis: 0,
    }
}
