//! The step that changes an API object.

use serde_json::Value;

use crate::api::{Api, WriteMode, Written};
use crate::error::{Error, Result};
use crate::kubeadm::meaning;
use crate::kubeadm::merge::{Outcome, Policy, Sides, merge};
use crate::model::json::merge_patch;
use crate::model::{ObjectRef, Step};

/// Controllers update a workload's status while it rolls, and each update makes a write stale.
const ATTEMPTS: usize = 20;

/// Makes the planned change to the object as it is now, so that what others changed meanwhile stays.
pub async fn put(api: &Api, step: &Step, mode: WriteMode) -> Result<()> {
    let Step::PutObject { object, before, after } = step else { return Ok(()) };
    for _ in 0..ATTEMPTS {
        let written = match (api.get(object).await?, before) {
            (None, None) => api.create(after, mode).await?,
            (Some(_), None) => return Ok(()),
            // Someone removed it on purpose since the run was planned.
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

fn changed(live: &Value, before: &Value, after: &Value) -> Option<Value> {
    let sides = Sides { base: before.clone(), local: live.clone(), ..Sides::toward(after.clone()) };
    let merged = merge(sides, Policy::Stop);
    merged.edits.iter().all(|edit| edit.outcome != Outcome::Conflict).then_some(merged.document)
}

fn changed_meanwhile(object: &ObjectRef) -> Error {
    Error::failed(format!("{object} was changed by someone else since the run was planned, and is left alone"))
        .hint("run the same command again: it starts from the object as it is now")
}
