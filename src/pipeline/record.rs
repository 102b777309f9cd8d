//! What a run generated for a file: the base of the next merge. The stored format is stable.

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
    /// The image in the file that was written. Another image means that kubeadm has run since.
    image: String,
    rendered: Value,
    patched: Value,
}

fn path(name: &str) -> String {
    format!("{}/{name}.json", paths::RECORDS)
}

/// With patches, this run's replace the last run's. Without, what those did counts as a local edit and stays.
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
