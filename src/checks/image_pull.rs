//! In a preview, reports images that are missing from the node while pulling is disabled. A real run pulls images
//! before its first change.

use super::{CheckContext, Finding, Findings, IMAGE_PULL};

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node().filter(|node| context.is_preview && node.system.runtime_fault.is_none()) else {
        return;
    };
    if let Some(reason) = &node.system.images_error {
        return findings.unchecked(format!("which images the node has: {reason}"), "check the container runtime");
    }
    let absent: Vec<_> = context.images.difference(&node.system.images).map(String::as_str).collect();
    if !absent.is_empty() && !context.allow.pulling {
        findings.block(
            format!("pulling is off, and these images are not on the node: {}", absent.join(", ")),
            "import them into the runtime",
        );
    }
}

pub fn failure(image: &str, reason: &str) -> Finding {
    let field = if image.contains("coredns") { "dns.imageRepository" } else { "imageRepository" };
    let fix =
        format!("check the version, the registry and {field} in kubeadm-config, or import the image into the runtime");
    Finding::blocker(IMAGE_PULL, format!("cannot get {image}: {reason}"), fix)
}

pub fn not_synced(reason: &str) -> Finding {
    let cause = format!("the images were not flushed to disk, so a power cut could damage them: {reason}");
    Finding::warning(IMAGE_PULL, cause, "run `sync` on the node")
}
