//! Checks for a vendor's or an operator's own build of a component, which the upgrade would replace with the stock one.

use super::{CheckContext, Findings};
use crate::kubeadm::addons::Addon;
use crate::model::json::JsonExt;
use crate::model::{Component, Image, Step};

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let mut check_image = |live: &str, new: &str| {
        if Image::parse(live).is_custom_build() && !Image::parse(new).is_custom_build() {
            findings.block(
                format!("{live} is a custom build, and would be replaced with the stock {new}"),
                "name your build of the target: in the version, in etcd.local.imageTag, or in a patch",
            );
        }
    };
    for component in Component::ALL.into_iter().filter(|component| context.swaps(*component)) {
        if let Some((live, new)) =
            context.node().and_then(|node| node.manifest(component).ok()).zip(context.manifest(component))
        {
            check_image(live.image(), new.image());
        }
    }
    let proxy = Addon::KubeProxy;
    for step in context.steps {
        if let Step::PutObject { object, before: Some(live), after } = step
            && *object == proxy.workload()
        {
            check_image(proxy.container(live).text("/image"), proxy.container(after).text("/image"));
        }
    }
}
