//! The step that changes an API object.

use serde_json::Value;

use crate::api::{Api, WriteMode, Written};
use crate::error::{Error, Result};
use crate::kubeadm::meaning;
use crate::kubeadm::merge::{Outcome, Policy, Sides, merge};
use crate::model::json::merge_patch;
use crate::model::{ObjectRef, Step};

/// How often a write is tried. During a rollout, each status update of the workload causes a resourceVersion conflict.
const ATTEMPTS: usize = 20;

/// Applies the planned change to the current object, keeping the changes that others made since planning.
pub async fn put(api: &Api, step: &Step, mode: WriteMode) -> Result<()> {
    let Step::PutObject { object, before, after } = step else { return Ok(()) };
    for _ in 0..ATTEMPTS {
        let written = match (api.get(object).await?, before) {
            (None, None) => api.create(after, mode).await?,
            (Some(_), None) => return Ok(()),
            // Someone deleted the object after planning, so it is not created again.
            (None, Some(_)) => return Err(changed_meanwhile(object)),
            (Some(live), Some(before)) => {
                let wanted = changed(&live, before, after).ok_or_else(|| changed_meanwhile(object))?;
                if meaning::same(&live, &wanted) {
                    return Ok(());
                }
                api.patch(&live, &merge_patch(&live, &wanted), mode).await?
            }
        };
        if written != Written::Stale {
            return Ok(());
        }
    }
    Err(changed_meanwhile(object))
}

/// Merges the change from `before` to `after` into the live object. Returns `None` on a conflict.
fn changed(live: &Value, before: &Value, after: &Value) -> Option<Value> {
    let sides = Sides { base: before.clone(), local: live.clone(), ..Sides::toward(after.clone()) };
    let merged = merge(sides, Policy::Stop);
    merged.edits.iter().all(|edit| edit.outcome != Outcome::Conflict).then_some(merged.document)
}

fn changed_meanwhile(object: &ObjectRef) -> Error {
    Error::failed(format!("{object} was changed by someone else since the run was planned, and is left alone"))
        .hint("run the same command again: it starts from the object as it is now")
}
