//! Records what a run generated for a file, for use as the base of the next three-way merge. The format is stable.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Plan;
use crate::facts::Node;
use crate::kubeadm::merge::Sides;
use crate::model::paths;

const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    format: u64,
    /// The image in the file that was written. If the file now has another, kubeadm has run since and the record is
    /// stale.
    image: String,
    rendered: Value,
    patched: Value,
}

fn path(name: &str) -> String {
    format!("{}/{name}.json", paths::RECORDS)
}

/// Returns the recorded merge base, unless it is missing or stale. If this run has patches, the base includes the last
/// run's patches, so that the new ones replace them. Otherwise it does not, so that their changes are kept as local
/// edits.
pub fn base(node: &Node, name: &str, image: &str, has_patches: bool) -> Option<Value> {
    let record: Record = serde_json::from_str(node.file(path(name))?).ok()?;
    (record.format <= FORMAT && record.image == image).then_some(if has_patches {
        record.patched
    } else {
        record.rendered
    })
}

pub fn write(plan: &mut Plan, node: &Node, name: &str, image: &str, sides: &Sides) {
    let record = Record {
        format: FORMAT,
        image: image.to_owned(),
        rendered: sides.unpatched.clone(),
        patched: sides.target.clone(),
    };
    plan.write(node, &path(name), format!("{}\n", serde_json::json!(record)));
}
