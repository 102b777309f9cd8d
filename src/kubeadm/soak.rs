//! A soak runs a component's new image with `--emulated-version` set to the old minor.
//!
//! A soaking manifest is the old manifest with three changes: the image, the flag, and an annotation that holds the old
//! image. Planning takes them off first, so the node counts as being at the old version and none of them as a local edit.

use serde_json::Value;

use super::manifest::Manifest;
use crate::error::{Error, Result};
use crate::model::json::JsonExt;
use crate::model::{Image, Version};

/// The first minor whose components can emulate the one before.
pub const FIRST_MINOR: u64 = 32;
const OLD_IMAGE: &str = "kubewinch.io/soak-from";
const FLAG: &str = "emulated-version";

/// The version that a soaking component emulates.
pub fn old_version(manifest: &Manifest) -> Option<Version> {
    Image::parse(manifest.pod["metadata"]["annotations"][OLD_IMAGE].as_str()?).version()
}

/// Returns the Pod with this image, emulating the minor of its present one.
pub fn begin(old: &Manifest, image: &str) -> Result<Value> {
    let refusal = |cause| Error::refused(format!("{} cannot soak: {cause}", old.component));
    let version = old.version().ok_or_else(|| refusal("its image's tag is not a version").hint("leave out --soak"))?;
    if old.flag(FLAG).is_some() {
        return Err(refusal("it has --emulated-version already").hint("remove that flag, or leave out --soak"));
    }
    let mut pod = old.pod.clone();
    pod.mapping(&["metadata", "annotations"]).insert(OLD_IMAGE.into(), old.image().into());
    if let Some(container) = pod.pointer_mut(&old.container_pointer()) {
        let list = if container["args"].is_array() { "args" } else { "command" };
        let flag = Value::from(format!("--{FLAG}=1.{}", version.minor()));
        container[list] = [container.items(&format!("/{list}")), &[flag]].concat().into();
        container["image"] = image.into();
    }
    Ok(pod)
}

/// Returns the manifest as it would be without the soak. Any other manifest is returned as it is.
pub fn without(mut manifest: Manifest) -> Manifest {
    let (old_image, pointer) =
        (manifest.pod.drop_key("/metadata/annotations", OLD_IMAGE), manifest.container_pointer());
    if let Some((old_image, container)) = old_image.zip(manifest.pod.pointer_mut(&pointer)) {
        container["image"] = old_image;
        for list in ["command", "args"] {
            if let Some(Value::Array(words)) = container.get_mut(list) {
                words.retain(|word| !word.text("").starts_with(&format!("--{FLAG}=")));
            }
        }
    }
    manifest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubeadm::meaning;
    use crate::model::Component;

    fn scheduler(tag: &str, flag: &str) -> Manifest {
        let own = json!({"name": "kube-scheduler", "image": format!("r/s:{tag}"), "command": ["kube-scheduler", flag]});
        Manifest::of(
            Component::Scheduler,
            json!({"metadata": {"name": "s"}, "spec": {"containers": [{"name": "log"}, own]}}),
        )
    }

    #[test]
    fn a_soak_changes_only_the_image_and_the_flag_and_can_be_taken_off() {
        let old = scheduler("v1.33.4", "--v=2");
        let soaking = Manifest::of(old.component, begin(&old, "r/s:v1.34.3").unwrap());
        assert_eq!(soaking.container()["command"], json!(["kube-scheduler", "--v=2", "--emulated-version=1.33"]));
        assert_eq!((soaking.image(), old_version(&soaking)), ("r/s:v1.34.3", old.version()));
        assert!(meaning::same(&without(soaking).pod, &old.pod));
    }

    #[test]
    fn an_operators_own_emulation_is_not_a_soak_and_rules_one_out() {
        let own = scheduler("v1.33.4", "--emulated-version=1.32");
        assert_eq!((old_version(&own), without(own.clone()).pod), (None, own.pod.clone()));
        assert!(begin(&own, "r/s:v1.34.3").is_err() && begin(&scheduler("latest", "--v=2"), "r/s:v1.34.3").is_err());
    }
}
