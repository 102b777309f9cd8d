//! Upgrades CoreDNS and kube-proxy once every API server runs the target version. A missing add-on is not installed.

use serde_json::Value;

use crate::error::Result;
use crate::kubeadm::addons::{self, Addon};
use crate::kubeadm::cluster_config::ClusterConfig;
use crate::kubeadm::manifest::proxy_variables;
use crate::kubeadm::merge::{Sides, closest};
use crate::kubeadm::release::Release;
use crate::kubeadm::{meaning, with_component_config};
use crate::model::json::JsonExt;
use crate::model::{Image, Version};
use crate::pipeline::{Plan, Upgrade};
use crate::report::some_of;
use crate::yaml;

pub fn plan(upgrade: &Upgrade, plan: &mut Plan) -> Result<()> {
    let behind = if upgrade.request.api_servers_are_upgraded { Vec::new() } else { servers_behind(upgrade) };
    for addon in
        Addon::ALL.into_iter().filter(|addon| upgrade.request.selection.plans(&format!("addon/{}", addon.name())))
    {
        let installed = upgrade.facts.object(&addon.workload()).zip(upgrade.facts.object(&addon.config_map()));
        let Some((live, config_map)) = installed.filter(|_| !addon.disabled(upgrade.config())) else {
            plan.notes.push(format!("{}, which is absent or disabled", addon.name()));
            continue;
        };
        // Merges the workload even if it is not updated yet, so that a conflict or a missing image already stops the
        // upgrade of the first control plane.
        let wanted = workload(upgrade, addon, live, plan)?;
        let image = addon.container(&wanted).text("/image");
        if image != addon.container(live).text("/image") {
            plan.images.insert(image.to_owned());
        }
        if behind.is_empty() {
            let minor_changes =
                tag_version(addon, live).is_none_or(|old| old.minor() != upgrade.target.version.minor());
            if let Some(updated) = configuration(upgrade, addon, config_map, minor_changes) {
                plan.put(Some(config_map), updated);
            }
            plan.grant(upgrade, addon.rbac());
            plan.put(Some(live), wanted);
        }
    }
    if !behind.is_empty() {
        plan.notes.push(format!(
            "the add-ons, until the API server runs {} on {}",
            upgrade.target.version,
            some_of(behind)
        ));
    }
    Ok(())
}

/// Returns the control planes whose API server will not yet run the target version when this phase runs.
fn servers_behind(upgrade: &Upgrade) -> Vec<String> {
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
    versions
        .iter()
        .filter(|(_, version)| version.numbers() != target.numbers())
        .map(|(node, _)| node.to_string())
        .chain(without_mirror_pod)
        .collect()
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
    let default_tag = Version::from_tag(upgrade.target.coredns_tag());
    if addon == Addon::CoreDns && config.dns.image_tag.is_empty() && tag_version(addon, live) > default_tag {
        plan.notes.push(format!("CoreDNS's version: {running_tag} is newer than this release's"));
        config.dns.image_tag = running_tag.to_owned();
    }
    let mut unpatched = render(&config, &upgrade.target);
    addons::keep_scale(&mut unpatched, live);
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
