//! kubeadm's `UpgradePlan`, with kubewinch's additions in fields of their own.

use serde::Serialize;
use serde_json::{Value, json};

use crate::kubeadm::addons::{self, Addon};
use crate::kubeadm::merge::Outcome;
use crate::kubeadm::release::Release;
use crate::kubeadm::skew;
use crate::model::json::JsonExt;
use crate::model::{Component, Image};
use crate::node::proposal::Proposal;
use crate::pipeline::{Plan, Upgrade};
use crate::report::edits;
use crate::yaml;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub name: &'static str,
    pub current_version: String,
    pub new_version: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node_name: String,
}

/// Returns the components' current and target versions, in kubeadm's order. A component that the run would not change
/// has its current version as the target.
pub fn rows(upgrade: &Upgrade, target: &Release) -> Vec<Row> {
    let (facts, config, version) = (upgrade.facts, upgrade.config(), target.version.to_string());
    let tag = |image: &str| Image::parse(image).tag().to_owned();
    let newer = |current: &str, wanted: String| {
        let numbers = |tag: &str| crate::model::Version::from_tag(tag).map(|version| version.numbers());
        if numbers(current) > numbers(&wanted) { current.to_owned() } else { wanted }
    };
    let mut rows = Vec::new();
    let mut add = |name, mut found: Vec<(String, String)>, new: &dyn Fn(&str) -> String| {
        found.sort();
        rows.extend(found.into_iter().map(|(current, node_name)| Row {
            name,
            new_version: new(&current),
            current_version: current,
            node_name,
        }));
    };
    // Prefer the manifest on disk, because the mirror pod is out of date for a while after a rollback.
    let on_disk =
        |component, name: &str| facts.node.as_ref().filter(|node| node.name == name)?.manifest(component).ok();
    let pods = |component| {
        let pods =
            facts.mirror_pods(component).map(|(node, mirror)| (on_disk(component, node).unwrap_or(mirror), node));
        pods.map(|(pod, node)| (tag(pod.image()), node.to_owned())).collect()
    };
    let addon =
        |addon: Addon| facts.object(&addon.workload()).map(|workload| tag(addon.container(workload).text("/image")));
    if facts.nodes().iter().any(|node| node.kubelet != version) {
        add("kubelet", facts.nodes().iter().map(|node| (node.kubelet.clone(), node.name.clone())).collect(), &|_| {
            version.clone()
        });
    }
    for component in Component::KUBERNETES {
        add(component.name(), pods(component), &|_| version.clone());
    }
    let proxy = addon(Addon::KubeProxy).map(|tag| (tag.trim_start_matches('v').to_owned(), String::new()));
    let is_left_alone = |addon: Addon| {
        let Some(live) = facts.object(&addon.workload()) else { return false };
        let is_custom = Image::parse(addon.container(live).text("/image")).is_custom_build();
        addons::manager(live).is_some() || (addon == Addon::CoreDns && is_custom && config.dns.image_tag.is_empty())
    };
    let or_current = |addon, current: &str, new: String| if is_left_alone(addon) { current.to_owned() } else { new };
    add("kube-proxy", proxy.into_iter().collect(), &|current| or_current(Addon::KubeProxy, current, version.clone()));
    let dns = addon(Addon::CoreDns).map(|tag| (tag, String::new()));
    add("CoreDNS", dns.into_iter().collect(), &|current| {
        or_current(Addon::CoreDns, current, newer(current, tag(&config.coredns_image(target))))
    });
    let etcd = |current: &str| match upgrade.request.etcd_upgrade && config.etcd.external.is_none() {
        true => newer(current, tag(&config.image(Component::Etcd, target))),
        false => current.to_owned(),
    };
    add("etcd", pods(Component::Etcd), &etcd);
    rows
}

pub fn build(Proposal { upgrade, plan, findings }: &Proposal, offers: &[Release]) -> Value {
    let running = &upgrade.running.version;
    let offer = |target: &Release| {
        let in_series = upgrade.request.version.is_some() || target.version.minor() == running.minor();
        json!({
            "description": if in_series { format!("version in the v1.{} series", running.minor()) } else { "stable version".into() },
            "components": rows(upgrade, target),
            "version": target.version,
            "path": skew::path(running, &target.version),
            "tried": target.tried(),
            "source": target.source(),
        })
    };
    let proxy = upgrade
        .facts
        .object(&Addon::KubeProxy.config_map())
        .and_then(|found| yaml::parse(found["data"]["config.conf"].text(""), "").ok());
    let configs = [
        ("kubeproxy.config.k8s.io", "v1alpha1", proxy.unwrap_or_default()),
        ("kubelet.config.k8s.io", "v1beta1", upgrade.settings.kubelet.clone()),
    ];
    let config_versions = configs.map(|(group, preferred, document)| {
        let current = document.text("/apiVersion").rsplit('/').next().unwrap_or_default();
        json!({"group": group, "currentVersion": current, "preferredVersion": preferred, "manualUpgradeRequired": !["", preferred].contains(&current)})
    });
    json!({
        "kind": "UpgradePlan",
        "apiVersion": "output.kubeadm.k8s.io/v1alpha3",
        "availableUpgrades": offers.iter().map(offer).collect::<Vec<_>>(),
        "configVersions": config_versions,
        "clusterVersion": running,
        "findings": findings,
        "localEdits": local_edits(plan),
    })
}

pub fn local_edits(plan: &Plan) -> Vec<Value> {
    let local_edits = plan.merges.iter().flat_map(|merge| {
        merge.edits.iter().map(|edit| {
            let outcome = match edit.outcome {
                Outcome::Kept => "kept",
                Outcome::Dropped => "dropped",
                Outcome::Conflict => "conflict",
            };
            json!({"subject": merge.subject, "path": edit.path, "value": edits::value(edit, &edit.local), "outcome": outcome})
        })
    });
    local_edits.collect()
}
