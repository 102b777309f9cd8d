//! The upgrade of one node, as a list of phases. The first ones gather facts. The others turn facts
//! into steps with no I/O, so a diff, a dry run and a real run all come from the same steps.

pub mod addon;
pub mod bootstrap_token;
pub mod config_fetch;
pub mod control_plane;
pub mod kubeconfig;
pub mod kubelet;
pub mod kubelet_config;
pub mod node_identity;
pub mod post_upgrade;
pub mod preflight;
pub mod readiness;
pub mod target_kubeadm;
pub mod upload_config;

use crate::error::{Error, Result};
use crate::pipeline::{Command, Phase, Role::*};

pub const ORDER: [Phase; 13] = [
    Phase::gathers("preflight", |discovery| Box::pin(preflight::gather(discovery))),
    Phase::gathers("config-fetch", |discovery| Box::pin(config_fetch::gather(discovery))),
    Phase::gathers("node-identity", |discovery| Box::pin(node_identity::gather(discovery))),
    Phase::gathers("readiness", |discovery| Box::pin(readiness::gather(discovery))),
    Phase::completes("target-kubeadm", |discovery| Box::pin(target_kubeadm::gather(discovery))),
    Phase::plans("control-plane", &[], ControlPlane, control_plane::plan),
    Phase::plans("upload-config", &["kubeadm", "kubelet"], FirstControlPlane, upload_config::plan),
    Phase::plans("kubeconfig", &[], ControlPlane, kubeconfig::plan),
    Phase::plans("kubelet-config", &[], AnyNode, kubelet_config::plan),
    Phase::plans("bootstrap-token", &[], FirstControlPlane, bootstrap_token::plan),
    Phase::plans("addon", &["coredns", "kube-proxy"], ControlPlane, addon::plan),
    Phase::plans("post-upgrade", &[], AnyNode, post_upgrade::plan),
    Phase::plans("kubelet", &[], DrainedNode, kubelet::plan),
];

/// Checks a phase name from a flag or a `--config` file, and returns it without a trailing `/all`.
pub fn parse_name(given: &str, command: Command) -> Result<String> {
    let name = given.trim().trim_end_matches("/all");
    let known: Vec<_> = ORDER.iter().flat_map(|phase| phase.names(command)).collect();
    if known.iter().any(|phase| phase == name) {
        return Ok(name.to_owned());
    }
    Err(Error::failed(format!("`upgrade {}` has no phase {given}", command.section_name()))
        .hint(format!("the phases are {}", known.join(", "))))
}

pub fn parse_names(given: &[String], command: Command) -> Result<Vec<String>> {
    given.iter().filter(|name| !name.is_empty()).map(|name| parse_name(name, command)).collect()
}
