//! One static pod's new manifest: what the target generates, with the local edits carried over.

use std::path::Path;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::facts::Node;
use crate::kubeadm::cluster_config::ClusterConfig;
use crate::kubeadm::manifest::{Manifest, proxy_variables};
use crate::kubeadm::merge::Sides;
use crate::kubeadm::release::Release;
use crate::kubeadm::render::{CA_FOLDERS, Renderer, Site, keep_etcd_identity};
use crate::kubeadm::{comments, meaning};
use crate::model::{Component, Image, PodSwap};
use crate::pipeline::{Plan, Upgrade, record};

pub struct Change {
    pub swap: PodSwap,
    pub image: String,
    pub sides: Sides,
}

/// `None` if the manifest means that already.
pub fn change(upgrade: &Upgrade, node: &Node, component: Component, plan: &mut Plan) -> Result<Option<Change>> {
    let (live, patches) = (node.manifest(component)?, &upgrade.request.patches);
    let site = site(upgrade, node, &live)?;
    let mut config = upgrade.config().clone();
    if component == Component::Etcd {
        never_downgrade(&mut config, &upgrade.target, &live, plan);
    }
    let unpatched = render(&config, &upgrade.target, &site, &live);
    let target = patches.apply(component.name(), &unpatched)?;
    let (base, stock) = match record::base(node, component.name(), live.image(), patches.touch(component.name())) {
        Some(recorded) => (recorded, Vec::new()),
        None => unrecorded_bases(upgrade, &site, &live),
    };
    let sides = Sides { base, stock, local: live.pod.clone(), target, unpatched };
    let mut pod = plan.merge(component.manifest().display(), component.name(), sides.clone(), upgrade.request.policy);
    if meaning::same(&pod, &live.pod) {
        return Ok(None);
    }
    pod.sort_all_objects();
    plan.need_images_of(&pod);
    let before = node.file(component.manifest()).unwrap_or_default().to_owned();
    let after = comments::rewrite(&before, &pod);
    let merged = Manifest::parse(component, &after)?;
    if merged.data_folder() != live.data_folder() {
        return Err(Error::invalid("a patch moves etcd's data directory, so etcd would start with no data")
            .hint("take that out of the patch; move the data by hand, apart from an upgrade"));
    }
    Ok(Some(Change { image: merged.image().to_owned(), swap: PodSwap { component, before, after }, sides }))
}

fn render(config: &ClusterConfig, release: &Release, site: &Site, live: &Manifest) -> Value {
    let mut pod = Renderer { config, release, site }.pod(live.component);
    if live.component == Component::Etcd {
        keep_etcd_identity(&mut pod, live);
    }
    pod
}

/// Addresses and proxies come from what runs now, not from the route table or the shell.
fn site(upgrade: &Upgrade, node: &Node, live: &Manifest) -> Result<Site> {
    let endpoint = node.manifest(Component::ApiServer)?.advertised().ok_or_else(|| {
        Error::invalid(format!("{} names no advertise address", Component::ApiServer.manifest().display()))
            .hint("add --advertise-address to it")
    })?;
    let exists = |path: &Path| !node.missing.contains(path);
    Ok(Site {
        node_name: node.name.clone(),
        endpoint,
        ca_folders: CA_FOLDERS
            .iter()
            .filter(|folder| exists(Path::new(folder)))
            .map(|folder| folder.to_string())
            .collect(),
        has_ca_key: exists(&Path::new(&upgrade.config().certificates_dir).join("ca.key")),
        proxy_variables: proxy_variables(live.container()),
        startup_timeout: upgrade.request.file.upgrade.timeouts.control_plane_component_health_check.0,
    })
}

/// The tag is pinned, rather than kept as an edit, so that the flags suit the etcd that will run.
fn never_downgrade(config: &mut ClusterConfig, target: &Release, live: &Manifest, plan: &mut Plan) {
    let wanted = config.image(Component::Etcd, target);
    if let Some((running, next)) = live.version().zip(Image::parse(&wanted).version())
        && running.numbers() >= next.numbers()
    {
        config.etcd.local.image_tag = Image::parse(live.image()).suffix[1..].to_owned();
        if running.numbers() > next.numbers() {
            plan.notes.push(format!(
                "etcd's version: {running} is newer than the {next} of this release or of etcd.local.imageTag"
            ));
        }
    }
}

/// With no record, nobody knows which configuration the file was made from. So the base is what an empty one
/// gives, and the file may also hold anything that a kubeadm could have written here.
fn unrecorded_bases(upgrade: &Upgrade, site: &Site, live: &Manifest) -> (Value, Vec<Value>) {
    let is_etcd = live.component == Component::Etcd;
    let running =
        live.version().filter(|_| !is_etcd).map_or(upgrade.running.clone(), |version| Release::nearest(&version));
    let site = Site { startup_timeout: None, ..site.clone() };
    let (config, mut bare) = (upgrade.settings.stored.as_ref().unwrap_or(upgrade.config()), upgrade.config().bare());
    if is_etcd && live.version().is_some() {
        bare.etcd.local.image_tag = Image::parse(live.image()).tag().to_owned();
    }
    let other_hosts = [
        Site { ca_folders: Default::default(), has_ca_key: !site.has_ca_key, ..site.clone() },
        Site { ca_folders: CA_FOLDERS.map(str::to_owned).into(), ..site.clone() },
    ];
    // A kubeadm can set up the minor before its own, and `--etcd-upgrade=false` leaves etcd further behind.
    let minor = running.version.minor();
    let writers =
        Release::all().filter(|other| other.version.minor() == minor + 1 || (is_etcd && other.version.minor() < minor));
    let mut stock = vec![render(config, &running, &site, live)];
    stock.extend(other_hosts.iter().map(|other| render(config, &running, other, live)));
    stock.extend(writers.map(|writer| render(config, &writer, &site, live)));
    (render(&bare, &running, &site, live), stock)
}
