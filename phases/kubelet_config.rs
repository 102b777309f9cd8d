//! Updates the kubelet's config.yaml, and moves the CRI socket from a kubelet flag and a Node annotation into the
//! kubelet's instance configuration file.
//!
//! The kubelet reads these files at its next start. They are written in an order that leaves a valid configuration
//! after every write, in case it restarts in between.

use std::path::Path;

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::facts::Node;
use crate::kubeadm::kubelet_config::{self, CRI_SOCKET_ANNOTATION, RUNTIME_ENDPOINT};
use crate::kubeadm::merge::Sides;
use crate::kubeadm::release::{NODE_LOCAL_CRI_SOCKET, Release};
use crate::kubeadm::{comments, kubelet_flags, meaning, patches};
use crate::model::ObjectRef;
use crate::model::json::JsonExt;
use crate::model::paths::{KUBELET_CONFIG, KUBELET_FLAGS, KUBELET_INSTANCE_CONFIG};
use crate::pipeline::{Plan, Upgrade, record};
use crate::yaml;

const RECORD: &str = "kubelet";

pub fn plan(upgrade: &Upgrade, plan: &mut Plan) -> Result<()> {
    let Some(node) = upgrade.node() else { return Ok(()) };
    let generated = upgrade.target.generated().and_then(|generated| generated.node.as_ref());
    let socket_is_local = match generated {
        Some(files) => files.instance_config.is_some(),
        None => upgrade.target.gate(NODE_LOCAL_CRI_SOCKET, &upgrade.config().feature_gates) == Some(true),
    };
    let mut instance = json!({});
    if socket_is_local {
        let text = node
            .file(KUBELET_INSTANCE_CONFIG)
            .map_or_else(|| kubelet_config::instance_config(&node.cri_socket), str::to_owned);
        let present = yaml::parse(&text, KUBELET_INSTANCE_CONFIG)?;
        instance = present.clone();
        instance.fill_from(generated.and_then(|files| files.instance_config.as_ref()).unwrap_or(&present));
        plan.write(node, KUBELET_INSTANCE_CONFIG, if instance == present { text } else { yaml::to_string(&instance) });
    }
    let kubelet = node.kubelet_settings();
    if kubelet.uses_kubeadms_config() {
        write_config(upgrade, node, &instance, plan)?;
    } else {
        let read = kubelet.config_file.map_or("no file".to_owned(), |path| path.display().to_string());
        plan.notes.push(format!("the kubelet's configuration: the kubelet reads {read}, and not {KUBELET_CONFIG}"));
    }
    if let Some(flags) = node.file(KUBELET_FLAGS).filter(|_| socket_is_local) {
        // The flag goes only if the kubelet finds the same socket without it.
        let without = kubelet_flags::without(flags, kubelet_flags::RUNTIME_ENDPOINT);
        let file = |path: &Path| if path == KUBELET_FLAGS { Some(&*without) } else { plan.file(node, path.to_str()?) };
        if node.kubelet.settings(&file).effective.config[RUNTIME_ENDPOINT] == node.cri_socket {
            plan.write(node, KUBELET_FLAGS, without);
        }
    }
    if let Some(live) = upgrade.facts.object(&ObjectRef::node(&node.name)) {
        let mut wanted = live.clone();
        let annotations = wanted.mapping(&["metadata", "annotations"]);
        if socket_is_local {
            annotations.remove(CRI_SOCKET_ANNOTATION);
        } else {
            annotations.entry(CRI_SOCKET_ANNOTATION).or_insert(node.cri_socket.clone().into());
        }
        plan.put(Some(live), wanted);
    }
    Ok(())
}

fn write_config(upgrade: &Upgrade, node: &Node, instance: &Value, plan: &mut Plan) -> Result<()> {
    let Upgrade { request, settings, running, target, .. } = upgrade;
    let text = node.file(KUBELET_CONFIG).ok_or_else(|| {
        Error::invalid(format!("{KUBELET_CONFIG} does not exist"))
            .hint("restore it, or copy it from ConfigMap kubelet-config")
    })?;
    let local = kubelet_config::parse(text, KUBELET_CONFIG)?;
    let mut shared = kubelet_config::defaulted(&settings.kubelet, &settings.cluster, target);
    if let Some(files) = target.generated().and_then(|generated| generated.node.as_ref()) {
        json_patch::merge(&mut shared, &files.config);
    }
    if node.system.resolved_is_active && shared["resolvConf"].is_null() {
        shared["resolvConf"] = "/run/systemd/resolve/resolv.conf".into();
    }
    let with_instance = |mut config: Value| {
        json_patch::merge(&mut config, instance);
        config
    };
    // Uses the running kubelet's release for the merge base during `upgrade cluster`, because the API server is
    // upgraded long before this file is.
    let kubelet = node.kubelet.reported.as_ref().filter(|_| request.kubelet_binaries.is_some());
    let running = &kubelet.map_or_else(|| running.clone(), Release::nearest);
    let recorded = record::base(node, RECORD, "", request.patches.touch(patches::KUBELET));
    let sides = Sides {
        base: recorded.unwrap_or_else(|| kubelet_config::stock(&settings.cluster, running)),
        stock: settings.replaced_kubelet.iter().cloned().collect(),
        local: local.clone(),
        target: with_instance(request.patches.apply(patches::KUBELET, &shared)?),
        unpatched: with_instance(shared),
    };
    let mut merged = plan.merge(KUBELET_CONFIG, patches::KUBELET, sides.clone(), request.policy);
    // A new minor's empty defaults mean nothing to the kubelet. They are written all the same, as kubeadm does.
    let mut completed = local.clone();
    completed.fill_from(&merged);
    if !meaning::same(&merged, &local) || (running.version.minor() != target.version.minor() && completed != local) {
        merged.sort_all_objects();
        comments::require_within_limit(text, KUBELET_CONFIG)?;
        plan.write(node, KUBELET_CONFIG, comments::rewrite(text, &merged));
        record::write(plan, node, RECORD, "", &sides);
    }
    Ok(())
}
