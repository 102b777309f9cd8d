//! A roll's progress, as lines for a person or as a stream of JSON. The JSON is a promise.

use std::time::Instant;

use serde::Serialize;
use serde_json::{Value, json};

use crate::error::Result;
use crate::model::Version;
use crate::report::{self, Task};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Check,
    #[serde(rename = "stage")]
    Files,
    ControlPlane,
    Addons,
    Rollout,
    Drain,
    Kubelet,
    Settle,
    HealthCheck,
}

pub struct Events {
    pub as_json: bool,
}

impl Events {
    /// `text` is the same news for a person.
    pub fn tell(&self, event: &str, fields: Value, text: impl FnOnce()) {
        if !self.as_json {
            return text();
        }
        let mut line = json!({"event": event, "time": jiff::Timestamp::now()});
        json_patch::merge(&mut line, &fields);
        report::result(line);
    }

    pub fn warn(&self, message: &str) {
        self.tell("warning", json!({"message": message}), || report::warn(message));
    }

    pub fn skipped(&self, node: &str, reason: &str) {
        self.tell("skipped", json!({"node": node, "reason": reason}), || {
            report::warn(format!("skipping {node}: {reason}"))
        });
    }

    /// Runs one stage of one node. Checking and staging happen everywhere at once, and get no line each.
    pub async fn stage<T>(
        &self,
        node: &str,
        stage: Stage,
        version: &Version,
        work: impl AsyncFnOnce(&dyn Fn(&str)) -> Result<T>,
    ) -> Result<T> {
        let label = match stage {
            Stage::Check | Stage::Files => None,
            Stage::ControlPlane => Some(format!("control plane to {version}")),
            Stage::Addons => Some(format!("add-ons to {version}")),
            Stage::Rollout => Some("wait for the controllers and add-ons".into()),
            Stage::Drain => Some("drain".into()),
            Stage::Kubelet => Some(format!("kubelet to {version}")),
            Stage::Settle => Some("wait for the evicted workloads".into()),
            Stage::HealthCheck => Some("health check".into()),
        };
        let task = label.filter(|_| !self.as_json).map(|label| Task::start(format!("{node}: {label}")));
        let (mut fields, began) = (json!({"node": node, "stage": stage, "version": version}), Instant::now());
        self.tell("started", fields.clone(), || {});
        let outcome = work(&|status| task.iter().for_each(|task| task.status(status))).await;
        fields["seconds"] = ((began.elapsed().as_secs_f64() * 10.0).round() / 10.0).into();
        fields["error"] = outcome.as_ref().err().map(|error| crate::redact::text(&error.cause)).into();
        self.tell(if outcome.is_ok() { "finished" } else { "failed" }, fields, || {
            task.into_iter().for_each(|task| task.finish(outcome.is_ok()))
        });
        outcome
    }
}
