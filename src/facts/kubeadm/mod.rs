//! Asks a release's own kubeadm what it generates for this cluster and node, with nothing real changed.

mod api;
mod node;
mod scratch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures::future::{OptionFuture, try_join_all};
use serde_json::{Value, json};

use self::api::ScratchApi;
use self::scratch::{DRY_RUN_FOLDER, Files, Scratch, TIMEOUT};
use super::Node;
use crate::error::{Error, Result};
use crate::host::system;
use crate::kubeadm::addons::Addon;
use crate::kubeadm::cluster_config::{Arg, ClusterConfig};
use crate::kubeadm::generated::{self, Generated};
use crate::kubeadm::kubelet_config::CRI_SOCKET_ANNOTATION;
use crate::kubeadm::manifest::{ENDPOINT_ANNOTATION, Manifest};
use crate::kubeadm::release::{Change, Release};
use crate::kubeadm::render::Site;
use crate::model::json::JsonExt;
use crate::model::{Component, ObjectRef, Version};

const CONFIG: &str = "/config.yaml";
/// kubeadm needs an advertise address even where it renders no manifest. This one is reserved for documentation.
const UNUSED_ENDPOINT: ([u8; 4], u16) = ([192, 0, 2, 1], 6443);

pub async fn version(kubeadm: &Path) -> Result<Version> {
    let printed = system::run(&kubeadm.to_string_lossy(), &["version", "--output=short"], TIMEOUT).await?;
    printed.parse().map_err(|_| Error::failed(format!("`{} version` printed no version", kubeadm.display())))
}

/// The cluster's configuration, as kubeadm is shown it.
pub struct Inputs<'a> {
    pub cluster: &'a ClusterConfig,
    pub kubelet: &'a Value,
    pub kube_proxy: Option<Value>,
    /// The add-ons to generate.
    pub addons: Vec<Addon>,
    /// False on a worker, which needs only the kubelet's files.
    pub has_cluster_work: bool,
    pub node: Option<&'a Node>,
    /// Set on a control plane.
    pub site: Option<Site>,
}

pub struct Kubeadm<'a> {
    path: &'a Path,
    release: &'a Release,
    inputs: &'a Inputs<'a>,
    /// kubeadm's own feature gates that this release has removed. Its upgrade tolerates them, and its `init` does not.
    removed_gates: Vec<String>,
    pub images: Vec<String>,
}

impl<'a> Kubeadm<'a> {
    /// Asks for the images, which also proves that this kubeadm accepts the configuration.
    pub async fn open(path: &'a Path, release: &'a Release, inputs: &'a Inputs<'a>) -> Result<Self> {
        let mut kubeadm = Self { path, release, inputs, removed_gates: Vec::new(), images: Vec::new() };
        loop {
            let scratch = Scratch::new(&kubeadm.config_file(inputs.cluster.stored_form(release)), [])?;
            match scratch.run(path, &format!("config images list --config={CONFIG}"), generated::parse_images).await {
                Ok(images) => return Ok(Self { images, ..kubeadm }),
                Err(error) => {
                    let is_removed =
                        |gate: &&String| error.cause.contains(&format!(" {gate} is not a valid feature name"));
                    let mut gates = inputs.cluster.feature_gates.keys().filter(is_removed);
                    let gate = gates.find(|gate| !kubeadm.removed_gates.contains(gate)).cloned();
                    kubeadm.removed_gates.push(gate.ok_or(error)?);
                }
            }
        }
    }

    /// Generates everything. `own_config` is the ClusterConfiguration as it applies to this node's static pods. Also
    /// returns the phases of this kubeadm's `upgrade apply`.
    pub async fn generate(self, own_config: ClusterConfig) -> Result<(Generated, Vec<String>)> {
        let (api, inputs) = (ScratchApi::start(self.api_answers()).await?, self.inputs);
        let (kubeconfig, has_phases) = (api.kubeconfig(), self.release.has(Change::UpgradePhases));
        let mut phases = vec!["upload-config/kubelet".to_owned()];
        phases.extend(inputs.addons.iter().map(|addon| addon.phase()));
        phases.extend(inputs.has_cluster_work.then(|| "upload-config/kubeadm".into()));
        phases.extend((inputs.has_cluster_work && has_phases).then(|| "bootstrap-token".into()));

        let objects = try_join_all(phases.into_iter().map(|phase| self.objects(phase, &kubeconfig)));
        let upgrade = inputs.node.filter(|_| has_phases).map(|node| node::upgrade(self.path, node, &kubeconfig));
        let upgrade = async { OptionFuture::from(upgrade).await.transpose() };
        let upgrade_phases = async {
            if !has_phases || !inputs.has_cluster_work {
                return Ok(Vec::new());
            }
            Scratch::new(&Files::new(), [])?.run(self.path, "upgrade apply --help", generated::parse_phases).await
        };
        let (pods, objects, upgraded, upgrade_phases) =
            tokio::try_join!(self.pods(own_config), objects, upgrade, upgrade_phases)?;
        let (node, not_done) = upgraded.unzip();
        let mut not_done = not_done.unwrap_or_default();
        not_done.extend(api.writes().iter().filter_map(|write| node::describe(write, self.node_name())));
        let objects = objects.into_iter().collect();
        let generated = Generated { images: self.images, pods, objects, node, not_done, ..Generated::default() };
        require_complete(&generated, &inputs.addons).map(|()| (generated, upgrade_phases))
    }

    async fn objects(&self, phase: String, kubeconfig: &str) -> Result<(String, Vec<Value>)> {
        let mut files = self.config_file(self.inputs.cluster.stored_form(self.release));
        files.insert(Path::new(DRY_RUN_FOLDER).join("admin.conf"), kubeconfig.to_owned());
        let line = format!("init phase {} --dry-run --config={CONFIG}", phase.replace('/', " "));
        Ok((phase, Scratch::new(&files, [])?.run(self.path, &line, generated::parse_created_objects).await?))
    }

    async fn pods(&self, mut config: ClusterConfig) -> Result<BTreeMap<Component, Value>> {
        let Some(site) = &self.inputs.site else { return Ok(BTreeMap::new()) };
        // kubeadm would learn that the CA's key is elsewhere from the certificates, which the scratch root lacks.
        for name in ["cluster-signing-cert-file", "cluster-signing-key-file"] {
            if !site.has_ca_key && config.extra_arg(Component::ControllerManager, name).is_none() {
                config.controller_manager.extra_args.push(Arg { name: name.into(), value: String::new() });
            }
        }
        let files = self.config_file(config.edited_form(self.release));
        let render = async |phase: &str, components: &[Component]| {
            let scratch = Scratch::new(&files, site.ca_folders.iter().map(String::as_str))?;
            let read = |component: &Component| {
                let manifest = Manifest::parse(*component, &scratch.read(component.manifest())?);
                Ok((*component, manifest.map_err(|error| error.within("its copy of"))?.pod))
            };
            let line = format!("init phase {phase} --config={CONFIG}");
            scratch.run(self.path, &line, |_| components.iter().map(read).collect::<Result<Vec<_>>>()).await
        };
        let etcd = config.etcd.external.is_none().then(|| render("etcd local", &[Component::Etcd]));
        let pods = try_join_all(etcd.into_iter().chain([render("control-plane all", &Component::KUBERNETES)])).await?;
        Ok(pods.into_iter().flatten().collect())
    }

    fn node_name(&self) -> &str {
        self.inputs.node.map_or("node", |node| &node.name)
    }

    fn cri_socket(&self) -> &str {
        self.inputs.node.map_or("unix:///var/run/containerd/containerd.sock", |node| &node.cri_socket)
    }

    fn endpoint(&self) -> std::net::SocketAddr {
        self.inputs.site.as_ref().map_or(UNUSED_ENDPOINT.into(), |site| site.endpoint)
    }

    fn config_file(&self, mut cluster: Value) -> Files {
        self.removed_gates.iter().for_each(|gate| drop(cluster.drop_key("/featureGates", gate)));
        let mut init = json!({
            "apiVersion": cluster["apiVersion"],
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": self.endpoint().ip(), "bindPort": self.endpoint().port()},
            "nodeRegistration": {"name": self.node_name(), "criSocket": self.cri_socket()},
        });
        if let Some(timeout) = self.inputs.site.as_ref().and_then(|site| site.startup_timeout) {
            init["timeouts"]["controlPlaneComponentHealthCheck"] = format!("{}s", timeout.as_secs()).into();
        }
        let documents = [&init, &cluster, self.inputs.kubelet].into_iter().chain(&self.inputs.kube_proxy);
        [(PathBuf::from(CONFIG), documents.map(crate::yaml::to_string).collect::<Vec<_>>().join("---\n"))].into()
    }

    /// What kubeadm reads from the API. The cluster seems to have no add-ons, so that it prints all of their objects.
    fn api_answers(&self) -> BTreeMap<String, Value> {
        let (name, stored) = (self.node_name(), self.inputs.cluster.stored_form(self.release));
        let config_map = |name: &str, key: &str, document: &Value| {
            let metadata = json!({"name": name, "namespace": "kube-system"});
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {key: crate::yaml::to_string(document)}})
        };
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {
            "name": name, "labels": {"kubernetes.io/hostname": name}, "annotations": {CRI_SOCKET_ANNOTATION: self.cri_socket()},
        }});
        let api_server = json!({"spec": {"nodeName": name}, "metadata": {
            "name": format!("kube-apiserver-{name}"),
            "labels": {"component": "kube-apiserver", "tier": "control-plane"},
            "annotations": {ENDPOINT_ANNOTATION: self.endpoint()},
        }});
        let review = json!({
            "apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview",
            "status": {"userInfo": {"username": format!("system:node:{name}")}},
        });
        let objects = [
            config_map("kubeadm-config", "ClusterConfiguration", &stored),
            config_map("kubelet-config", "kubelet", self.inputs.kubelet),
            node,
        ];
        let others = [
            ("/version", json!({"gitVersion": self.release.version})),
            ("/apis/authentication.k8s.io/v1/selfsubjectreviews", review),
            (
                "/api/v1/namespaces/kube-system/pods",
                json!({"apiVersion": "v1", "kind": "PodList", "items": [api_server]}),
            ),
            (
                "/apis/apps/v1/namespaces/kube-system/deployments",
                json!({"apiVersion": "apps/v1", "kind": "DeploymentList", "items": []}),
            ),
        ];
        let objects = objects.map(|object| (ObjectRef::of(&object).path(), object));
        objects.into_iter().chain(others.map(|(path, answer)| (path.to_owned(), answer))).collect()
    }
}

/// Fails unless everything that planning will look for is there, so that it never falls back on the tables unnoticed.
fn require_complete(generated: &Generated, addons: &[Addon]) -> Result<()> {
    let mut found =
        vec![(ObjectRef::config_map("kubelet-config"), generated.document("kubelet-config", "kubelet").is_some())];
    for addon in addons {
        let first =
            generated.object(&addon.workload()).map(|workload| workload.text("/spec/template/spec/containers/0/name"));
        found.push((addon.workload(), first == Some(addon.name())));
        found.push((
            addon.config_map(),
            match addon {
                Addon::CoreDns => {
                    generated.object(&addon.config_map()).is_some_and(|own| own["data"]["Corefile"].is_string())
                }
                Addon::KubeProxy => generated.document(addon.name(), "config.conf").is_some(),
            },
        ));
    }
    match found.into_iter().find(|(_, is_there)| !is_there) {
        Some((object, _)) => {
            Err(Error::failed(format!("it does not generate {object} in a form that kubewinch knows")))
        }
        None => Ok(()),
    }
}
