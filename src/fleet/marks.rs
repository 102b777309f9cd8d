//! What a roll writes on a Node. With the Lease, this is all of its state, so any workstation can go on.

use serde_json::{Value, json};

use crate::api::{Api, WriteMode, Written};
use crate::error::{Error, Result};
use crate::model::ObjectRef;
use crate::model::json::{JsonExt, merge_patch};

/// Says that the cordon is ours to lift. It is set in the same write as the cordon.
const CORDONED: &str = "kubewinch.io/cordoned";
/// Steers new pods away from a node that is still to be drained.
pub const OUTDATED: &str = "kubewinch.io/outdated";

#[derive(Clone, Copy)]
pub enum Mark {
    Outdated,
    Cordoned,
    /// Takes back the taint, and leaves a cordon.
    Untainted,
    /// Takes back the taint and our own cordon.
    Cleared,
}

impl Mark {
    fn apply(self, node: &mut Value) {
        let mut taints = node.items("/spec/taints").to_vec();
        match self {
            Self::Cordoned if node["spec"]["unschedulable"] == true => {}
            Self::Cordoned => {
                node.mapping(&["spec"]).insert("unschedulable".into(), true.into());
                node.mapping(&["metadata", "annotations"])
                    .insert(CORDONED.into(), jiff::Timestamp::now().to_string().into());
            }
            Self::Outdated if taints.iter().any(|taint| taint["key"] == OUTDATED) => {}
            Self::Outdated => taints.push(json!({"key": OUTDATED, "effect": "PreferNoSchedule"})),
            Self::Untainted | Self::Cleared => taints.retain(|taint| taint["key"] != OUTDATED),
        }
        if matches!(self, Self::Cleared) && node.drop_key("/metadata/annotations", CORDONED).is_some() {
            node.drop_key("/spec", "unschedulable");
        }
        if taints != node.items("/spec/taints") {
            node.mapping(&["spec"]).insert("taints".into(), taints.into());
        }
    }

    /// A Node that has left needs no mark.
    pub async fn set(self, api: &Api, name: &str) -> Result<()> {
        for _ in 0..10 {
            let Some(live) = api.get(&ObjectRef::node(name)).await? else { return Ok(()) };
            let mut wanted = live.clone();
            self.apply(&mut wanted);
            if wanted == live
                || api.patch(&live, &merge_patch(&live, &wanted), WriteMode::Store).await? != Written::Stale
            {
                return Ok(());
            }
        }
        Err(Error::failed(format!("Node {name} changes too often to be updated")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_marks_are_taken_back() {
        for spec in [json!({"taints": [{"key": "theirs"}]}), json!({"unschedulable": true, "taints": []})] {
            let original = json!({"metadata": {"annotations": {}}, "spec": spec});
            let mut node = original.clone();
            [Mark::Outdated, Mark::Cordoned, Mark::Cordoned].iter().for_each(|mark| mark.apply(&mut node));
            assert_eq!(node["spec"]["unschedulable"], true);
            Mark::Cleared.apply(&mut node);
            assert_eq!(node, original);
        }
    }
}
