//! Finds an image with a program that can restore an etcd snapshot.
//!
//! It is the cluster's own etcd image if possible. Kubernetes built its images of etcd up to 3.6.4 without etcdutl, and
//! from 3.6 on etcdctl cannot restore. A later patch of the same minor writes the same format.

use crate::error::{Error, Result};
use crate::kubeadm::release::Release;
use crate::model::{Image, Version};

/// How trying one image has failed.
pub enum Failure {
    /// The image cannot be had, or lacks the programs. Another one may do.
    NoTool(String),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// The programs to try in an image, in order.
pub fn programs(image: &str) -> &'static [&'static str] {
    let has_only_etcdutl = Image::parse(image).version().is_some_and(|version| version.series() >= (3, 6));
    if has_only_etcdutl { &["etcdutl"] } else { &["etcdutl", "etcdctl"] }
}

/// The tag that a restore needs in place of this version's, if its official image is known to have no tool.
pub fn replacement_tag(etcd: &Version) -> Option<String> {
    later_tags(etcd).into_iter().next().filter(|_| ((3, 6, 0)..(3, 6, 5)).contains(&etcd.numbers()))
}

fn is_later_patch(tag: &str, etcd: &Version) -> bool {
    Version::from_tag(tag).is_some_and(|found| found.series() == etcd.series() && found.patch() > etcd.patch())
}

/// The later patches of this etcd that the last patch release of a Kubernetes minor uses, oldest first.
fn later_tags(etcd: &Version) -> Vec<String> {
    let releases = (0..).map(|minor| Release::find(&Version::kubernetes(minor, u64::MAX)));
    let tags = releases.skip_while(Option::is_none).map_while(|release| Some(release?.etcd_tag().to_owned()));
    let mut tags: Vec<_> = tags.filter(|tag| is_later_patch(tag, etcd)).collect();
    tags.dedup();
    tags
}

/// Calls `attempt` with the cluster's image, and then with later patches from the same repository until one has a tool.
/// Those in `on_node` come first. No other is pulled if the operator has pinned etcd by digest.
pub async fn with_image(
    own: &str,
    on_node: &[String],
    attempt: impl AsyncFn(&str) -> Result<(), Failure>,
) -> Result<()> {
    let (image, mut failures) = (Image::parse(own), Vec::new());
    let is_later = |name: &&String| {
        let other = Image::parse(name);
        other.repository == image.repository && image.version().is_some_and(|etcd| is_later_patch(other.tag(), &etcd))
    };
    let tags = image.version().map(|etcd| later_tags(&etcd)).unwrap_or_default();
    let released: Vec<_> = tags.iter().map(|tag| format!("{}:{tag}", image.repository)).collect();
    let to_pull = released.iter().filter(|name| !on_node.contains(name) && !image.suffix.contains('@'));
    for candidate in [own].into_iter().chain(on_node.iter().filter(is_later).chain(to_pull).map(String::as_str)) {
        match attempt(candidate).await {
            Ok(()) => return Ok(()),
            Err(Failure::Other(error)) => return Err(error),
            Err(Failure::NoTool(cause)) => failures.push(format!("{candidate}: {cause}")),
        }
    }
    let wanted = released.first().cloned().unwrap_or(format!("a later patch of {own} that has etcdutl"));
    Err(Error::failed(format!("no image of etcd has a tool that restores a snapshot:\n{}", failures.join("\n")))
        .hint(format!("put {wanted} on this node, and run the same command; no data has been replaced")))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Returns the tags that were tried, when only `has_tool` has one.
    async fn tried(own: &str, on_node: &[&str], has_tool: &str) -> (Vec<String>, Result<()>) {
        let (tags, on_node) = (RefCell::new(Vec::new()), Vec::from_iter(on_node.iter().map(|name| name.to_string())));
        let attempt = async |image: &str| {
            tags.borrow_mut().push(Image::parse(image).tag().to_owned());
            if image == has_tool { Ok(()) } else { Err(Failure::NoTool("not found".into())) }
        };
        let outcome = with_image(own, &on_node, attempt).await;
        (tags.into_inner(), outcome)
    }

    #[tokio::test]
    async fn an_image_with_no_etcdutl_gives_way_to_a_later_patch_from_the_same_repository() {
        let (own, next) = ("m:5000/etcd:3.6.4-0", "m:5000/etcd:3.6.5-0");
        assert_eq!(tried(own, &[], own).await, (vec!["3.6.4-0".into()], Ok(())));
        assert_eq!(tried(own, &[], next).await, (vec!["3.6.4-0".into(), "3.6.5-0".into()], Ok(())));
        let on_node = ["m:5000/etcd:3.7.9-0", "m:5000/etcd:3.6.1-0", "other/etcd:3.6.7-0", "m:5000/etcd:3.6.9-0"];
        assert_eq!(tried(own, &on_node, on_node[3]).await.0, ["3.6.4-0", "3.6.9-0"]);
        assert_eq!((programs(own), programs("etcd:3.5.21-0")), (&["etcdutl"][..], &["etcdutl", "etcdctl"][..]));
    }

    #[tokio::test]
    async fn the_image_that_is_needed_is_named_and_is_not_pulled_beside_a_pinned_digest() {
        let (tags, outcome) = tried("r/etcd:3.6.4-0@sha256:ab", &[], "r/etcd:3.6.5-0").await;
        assert_eq!(tags, ["3.6.4-0"]);
        assert!(outcome.unwrap_err().hint.unwrap().starts_with("put r/etcd:3.6.5-0 on this node"));
        let replacements = ["3.5.21-0", "3.6.4-0", "3.6.5-0"].map(|tag| replacement_tag(&tag.parse().unwrap()));
        assert_eq!(replacements, [None, Some("3.6.5-0".into()), None]);
    }

    #[tokio::test]
    async fn a_tool_that_ran_and_failed_is_not_replaced() {
        let attempt = async |image: &str| Err(Failure::Other(Error::failed(format!("{image}: no space left"))));
        assert_eq!(with_image("etcd:3.6.4-0", &[], attempt).await.unwrap_err().cause, "etcd:3.6.4-0: no space left");
    }
}
