//! Checks that the advertise address belongs to this host, and that etcd listens where the API server connects to it.

use super::{CheckContext, Findings};
use crate::model::Component;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    if let Some(address) = context.node().and_then(|node| node.system.missing_address) {
        findings.warn(
            format!("the API server advertises {address}, which no interface of this host has"),
            "none is needed if NAT forwards that address to this host; the upgrade does not change it",
        );
    }
    let Some((api_server, etcd)) = context.manifest(Component::ApiServer).zip(context.manifest(Component::Etcd)) else {
        return;
    };
    let (etcd_servers, listeners) =
        (api_server.flag("etcd-servers").unwrap_or_default(), etcd.flag("listen-client-urls").unwrap_or_default());
    let is_loopback = |url: &&str| url.contains("//127.0.0.1:") || url.contains("//[::1]:");
    let is_served = |url: &str| {
        listeners
            .split(',')
            .any(|listener| listener == url || listener.contains("//0.0.0.0:") || listener.contains("//[::]:"))
    };
    if etcd_servers.split(',').all(|url| is_loopback(&url) && !is_served(url)) {
        findings.block(
            format!("the API server would connect to etcd at {etcd_servers}, but etcd would listen on {listeners}"),
            "make --etcd-servers and --listen-client-urls agree, in the manifests or in extraArgs",
        );
    }
}
