//! Upgrades CoreDNS and kube-proxy once every API server runs the target version. A missing add-on is not installed,
//! and one that another tool manages is left to it.

use serde_json::Value;

use crate::error::Result;
use crate::kubeadm::addons::{self, Addon};
use crate::kubeadm::cluster_config::ClusterConfig;
use crate::kubeadm::manifest::proxy_variables;
use crate::kubeadm::merge::{Policy, Sides, closest};
use crate::kubeadm::release::Release;
use crate::kubeadm::{meaning, with_component_config};
use crate::model::json::JsonExt;
use crate::model::{Image, Verdict, Version, Versions};
use crate::pipeline::{Plan, Upgrade};
use crate::report::some_of;
use crate::yaml;

pub fn plan(upgrade: &Upgrade, plan: &mut Plan) -> Result<()> {
    let servers =
        if upgrade.request.api_servers_are_upgraded { Verdict::Passed } else { servers_are_upgraded(upgrade) };
    for addon in Addon::ALL.into_iter().filter(|addon| upgrade.request.selection.plans(&addon.phase())) {
        let installed = upgrade.facts.object(&addon.workload()).zip(upgrade.facts.object(&addon.config_map()));
        let Some((live, config_map)) = installed.filter(|_| !addon.disabled(upgrade.config())) else {
            let is_forbidden = [addon.workload(), addon.config_map()]
                .iter()
                .any(|one| upgrade.facts.forbidden.contains_key(&one.path()));
            let state = if is_forbidden { "this credential may not read" } else { "is absent or disabled" };
            plan.notes.push(format!("{}, which {state}", addon.name()));
            continue;
        };
        if let Some(manager) = addons::manager(live) {
            plan.notes.push(format!("{}, which {manager} manages; upgrade it there", addon.name()));
            continue;
        }
        // Merges the workload even if it is not updated yet, so that a conflict, a missing image or a refused pod
        // already stops the upgrade of the first control plane.
        let wanted = workload(upgrade, addon, live, plan)?;
        let image = addon.container(&wanted).text("/image");
        if image != addon.container(live).text("/image") {
            plan.images.insert(image.to_owned());
        }
        plan.addon_pods.extend(addons::new_pod(live, &wanted).map(|pod| (addon, pod)));
        if servers == Verdict::Passed {
            let minor_changes =
                tag_version(addon, live).is_none_or(|old| old.minor() != upgrade.target.version.minor());
            if let Some(updated) = configuration(upgrade, addon, config_map, minor_changes) {
                match addons::manager(config_map) {
                    Some(manager) => plan.notes.push(format!("{}, which {manager} manages", addon.config_map())),
                    None => plan.put(Some(config_map), updated),
                }
            }
            plan.grant(upgrade, upgrade.target.grants(&addon.phase(), addon.rbac()));
            plan.put(Some(live), wanted);
        }
    }
    if let Verdict::Failed(reason) | Verdict::Unknown(reason) = servers {
        plan.notes.push(format!("the add-ons, {reason}"));
    }
    Ok(())
}

/// Passes if every API server will run the target version when this phase runs.
fn servers_are_upgraded(upgrade: &Upgrade) -> Verdict {
    let cluster = upgrade.facts.cluster.as_ref();
    if let Some(reason) = cluster.and_then(|cluster| cluster.pods.as_ref().err().or(cluster.nodes.as_ref().err())) {
        return Verdict::Unknown(format!("since the other API servers' versions are unknown: {reason}"));
    }
    let (mut versions, target) = (upgrade.facts.api_server_versions(), &upgrade.target.version);
    if let Some(node) = upgrade.node() {
        let own = if upgrade.request.selection.plans("control-plane") { target } else { &upgrade.running.version };
        versions.insert(&node.name, own.clone());
    }
    // A control plane may have no mirror pod, if admission rejected it. Its API server then counts as upgraded only if
    // its kubelet is.
    let without_mirror_pod =
        upgrade.facts.nodes().iter().filter(|node| node.control_plane && !versions.contains_key(node.name.as_str()));
    let without_mirror_pod = without_mirror_pod
        .filter(|node| node.kubelet.parse::<Version>().is_ok_and(|kubelet| kubelet < *target))
        .map(|node| node.name.clone());
    let behind = versions
        .iter()
        .filter(|(_, version)| version.numbers() != target.numbers())
        .map(|(node, _)| node.to_string())
        .chain(without_mirror_pod);
    Verdict::of_faults(behind.collect(), |nodes| format!("until the API server runs {target} on {}", some_of(nodes)))
}

fn tag_version(addon: Addon, workload: &Value) -> Option<Version> {
    Image::parse(addon.container(workload).text("/image")).version()
}

/// Returns the desired Deployment or DaemonSet. It equals `live` if nothing needs to change.
fn workload(upgrade: &Upgrade, addon: Addon, live: &Value, plan: &mut Plan) -> Result<Value> {
    let local = addons::authored_fields(live);
    let proxies = proxy_variables(addon.container(live));
    let render =
        |config: &ClusterConfig, release: &Release| addons::authored_fields(&addon.render(config, release, &proxies));
    let running_tag = Image::parse(addon.container(live).text("/image")).tag();

    let mut config = upgrade.config().clone();
    if addon == Addon::CoreDns && config.dns.image_tag.is_empty() {
        let is_custom = Image::parse(addon.container(live).text("/image")).is_custom_build();
        let reason = if tag_version(addon, live) > Version::from_tag(upgrade.target.coredns_tag()) {
            Some("is newer than this release's")
        } else if upgrade.request.versions == Versions::Kept
            && tag_version(addon, live) < Version::from_tag(upgrade.target.coredns_tag())
        {
            Some("is older than this release's; an upgrade or dns.imageTag moves it")
                .filter(|_| !running_tag.is_empty())
        } else {
            (is_custom && upgrade.request.policy != Policy::Reset)
                .then_some("is a custom build; dns.imageTag replaces it")
        };
        if let Some(reason) = reason {
            plan.notes.push(format!("CoreDNS's version: {running_tag} {reason}"));
            config.dns.image_tag = running_tag.to_owned();
        }
    }
    let mut unpatched = render(&config, &upgrade.target);
    addons::keep_scale(&mut unpatched, live);
    let is_behind = tag_version(addon, live).is_some_and(|version| version.differs_from(&upgrade.target.version));
    if addon == Addon::KubeProxy && upgrade.request.versions == Versions::Kept && is_behind {
        plan.notes.push(format!("kube-proxy's version: {running_tag} changes only in an upgrade"));
        let image = format!("{}:{running_tag}", Image::parse(addon.container(&unpatched).text("/image")).repository);
        addons::set_image(&mut unpatched, &image);
    }
    let target = upgrade.request.patches.apply(addon.patch_target(), &unpatched)?;

    // Renders the add-on for every release and uses the closest match as the merge base, because an add-on can be
    // several minors behind the control plane.
    let stored = upgrade.settings.stored.as_ref().unwrap_or(upgrade.config());
    let mut candidates: Vec<_> = Release::all().map(|release| render(stored, &release)).collect();
    for candidate in &mut candidates {
        addons::keep_scale(candidate, live);
        if tag_version(addon, live).is_some() {
            let image = format!("{}:{running_tag}", Image::parse(addon.container(candidate).text("/image")).repository);
            addons::set_image(candidate, &image);
        }
    }
    candidates.dedup();
    let base = closest(&candidates, &local);
    // An image from the default registry is not a local edit, even if the configuration now names a mirror.
    let mut from_default_registry = base.clone();
    let default_image =
        addon.container(&render(&stored.without_customisations(), &upgrade.running)).text("/image").to_owned();
    let default_image = Image::parse(&default_image);
    let tag = if tag_version(addon, live).is_some() { running_tag } else { default_image.tag() };
    addons::set_image(&mut from_default_registry, &format!("{}:{tag}", default_image.repository));
    let sides = Sides { base, stock: vec![from_default_registry], local: local.clone(), target, unpatched };
    let merged = plan.merge(addon.workload(), addon.patch_target(), sides, upgrade.request.policy);
    Ok(if meaning::same(&merged, &local) { live.clone() } else { addons::with_authored_fields(live, &merged) })
}

/// Returns the add-on's updated ConfigMap, or `None` to leave it unchanged. An edited Corefile is never replaced.
fn configuration(upgrade: &Upgrade, addon: Addon, config_map: &Value, minor_changes: bool) -> Option<Value> {
    let (config, target) = (upgrade.config(), &upgrade.target);
    match addon {
        // The release's Corefile may not suit the CoreDNS that a sync leaves in place.
        Addon::CoreDns if upgrade.request.versions == Versions::Kept => None,
        Addon::CoreDns => {
            let (text, wanted) = (config_map.text("/data/Corefile"), addons::corefile(config, target));
            let mut updated = config_map.clone();
            updated["data"]["Corefile"] = wanted.as_str().into();
            (addons::is_stock_corefile(text, config) && !addons::same_words(text, &wanted)).then_some(updated)
        }
        Addon::KubeProxy => {
            let stored = yaml::parse(config_map["data"]["config.conf"].text(""), "").ok().filter(|_| minor_changes)?;
            let defaulted = addons::kube_proxy_config(&stored, config, target);
            (defaulted != stored).then(|| with_component_config(config_map, "config.conf", yaml::to_string(&defaulted)))
        }
    }
}
