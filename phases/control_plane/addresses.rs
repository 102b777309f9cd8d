//! Keeps a node's own addresses. `extraArgs` apply to every control plane, but often hold the first one's address.

use std::net::{IpAddr, SocketAddr};

use crate::facts::Node;
use crate::kubeadm::cluster_config::ClusterConfig;
use crate::model::Component;

/// The flags that tell others where this node is. Certificates and etcd's member list depend on them.
const ADVERTISED: [&str; 3] = ["advertise-address", "advertise-client-urls", "initial-advertise-peer-urls"];
/// The flags whose address must be on one of the node's interfaces.
const BOUND: [&str; 5] =
    ["bind-address", "listen-client-urls", "listen-client-http-urls", "listen-peer-urls", "listen-metrics-urls"];

/// The addresses in a flag's value, without loopback and wildcard ones, which every node has.
fn addresses_in(value: &str) -> impl Iterator<Item = IpAddr> {
    let hosts = value.split(',').map(|url| url.split_once("://").map_or(url, |(_, host)| host).trim_end_matches('/'));
    let addresses = hosts.filter_map(|host| host.parse().or(host.parse::<SocketAddr>().map(|both| both.ip())).ok());
    addresses.filter(|address| !address.is_loopback() && !address.is_unspecified())
}

pub fn configured_addresses(config: &ClusterConfig) -> Vec<IpAddr> {
    let args = Component::ALL.into_iter().flat_map(|component| config.extra_args(component));
    args.filter(|arg| BOUND.contains(&arg.name.as_str())).flat_map(|arg| addresses_in(&arg.value)).collect()
}

/// Replaces each `extraArgs` value that names another host's address with the manifest's own. Returns a note for each.
pub fn keep_own(config: &mut ClusterConfig, node: &Node) -> Vec<(Component, String)> {
    let (advertised, mut notes) =
        (node.manifest(Component::ApiServer).ok().and_then(|api| api.advertised()), Vec::new());
    for component in Component::ALL {
        config.extra_args_mut(component).retain_mut(|arg| {
            let is_bound = BOUND.contains(&arg.name.as_str());
            let live = (is_bound || ADVERTISED.contains(&arg.name.as_str())).then(|| node.manifest(component));
            let Some(live) = live.and_then(Result::ok).map(|live| live.flag(&arg.name)) else { return true };
            let is_own = |address: &IpAddr| {
                advertised.is_some_and(|own| own.ip() == *address)
                    || (is_bound && node.system.own_addresses.contains(address))
                    || live.iter().any(|value| addresses_in(value).any(|known| known == *address))
            };
            let Some(foreign) = addresses_in(&arg.value).find(|address| !is_own(address)) else { return true };
            notes.push((
                component,
                format!("{component}'s --{}: the {foreign} in extraArgs is not this node's", arg.name),
            ));
            live.map(|value| arg.value = value).is_some()
        });
    }
    notes
}
