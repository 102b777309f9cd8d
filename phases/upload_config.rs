//! Uploads the configuration to the kubeadm-config and kubelet-config ConfigMaps, for the other nodes to read. Their
//! labels, annotations and other keys are kept.

use serde_json::json;

use super::config_fetch::{KUBEADM, KUBELET};
use crate::error::Result;
use crate::kubeadm::{PINNED_ETCD, kubelet_config, meaning, rbac, with_component_config};
use crate::model::json::JsonExt;
use crate::model::{ObjectRef, Version};
use crate::pipeline::{Plan, Upgrade};
use crate::yaml;

pub fn plan(upgrade: &Upgrade, plan: &mut Plan) -> Result<()> {
    let Upgrade { facts, settings, target, .. } = upgrade;
    let stored_version = settings.stored.as_ref().and_then(|stored| stored.kubernetes_version.parse::<Version>().ok());

    if upgrade.request.selection.plans("upload-config/kubeadm") {
        let is_same = settings
            .stored
            .as_ref()
            .is_some_and(|stored| meaning::same(&stored.comparable(), &settings.cluster.comparable()));
        if !is_same || stored_version.as_ref() != Some(&target.version) {
            let live = facts.object(&ObjectRef::config_map(KUBEADM.0));
            let empty = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": KUBEADM.0, "namespace": "kube-system"}});
            let mut wanted = live.cloned().unwrap_or(empty);
            wanted
                .mapping(&["data"])
                .insert(KUBEADM.1.into(), yaml::to_string(&settings.cluster.stored_form(target)).into());
            if wanted["metadata"]["annotations"][PINNED_ETCD] != settings.cluster.etcd.local.image_tag {
                wanted.drop_key("/metadata/annotations", PINNED_ETCD);
            }
            plan.put(live, wanted);
        }
        plan.grant(upgrade, target.grants("upload-config/kubeadm", rbac::kubeadm_config()));
    }

    if upgrade.request.selection.plans("upload-config/kubelet") {
        // The stored KubeletConfiguration gets new defaults only when the minor version changes.
        let defaulted = kubelet_config::defaulted(&settings.kubelet, &settings.cluster, target);
        let is_due = match &settings.replaced_kubelet {
            Some(stored) => !meaning::same(stored, &defaulted),
            None => {
                stored_version.is_none_or(|stored| stored.minor() != target.version.minor())
                    && defaulted != settings.kubelet
            }
        };
        if let Some(live) = facts.object(&ObjectRef::config_map(KUBELET.0))
            && is_due
        {
            plan.put(Some(live), with_component_config(live, KUBELET.1, yaml::to_string(&defaulted)));
        }
        plan.grant(upgrade, target.grants("upload-config/kubelet", rbac::kubelet_config()));
    }
    Ok(())
}
