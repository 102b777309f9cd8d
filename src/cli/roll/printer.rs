//! Prints a roll's events as lines for a person, or as one JSON object a line. The JSON is stable.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use console::style;
use serde_json::{Value, json};

use super::preview;
use crate::checks;
use crate::cluster::events::{Activity, Event, Observer, Stage, Summary};
use crate::cluster::preview::Preview;
use crate::error::Error;
use crate::model::Version;
use crate::node::inputs::Inputs;
use crate::report::{self, Task, count, some_of};

/// Stands for the node's name in a stage that belongs to no node.
const WHOLE_CLUSTER: &str = "the cluster";

pub struct Printer {
    as_json: bool,
    /// The progress line of each node that has a stage running.
    lines: RefCell<BTreeMap<String, Task>>,
}

impl Printer {
    pub fn new(as_json: bool) -> Self {
        Self { as_json, lines: RefCell::default() }
    }

    /// Prints the JSON event, or calls `text` to print the same for a person.
    fn print(&self, event: &str, fields: Value, text: impl FnOnce()) {
        if !self.as_json {
            return text();
        }
        let mut line = json!({"event": event, "time": jiff::Timestamp::now()});
        json_patch::merge(&mut line, &fields);
        report::document(line, Value::to_string);
    }

    pub fn preview(&self, preview: &Preview, inputs: &Inputs) {
        self.print("plan", preview::json(preview), || {
            report::result(preview::text(preview, inputs));
            preview.findings.iter().for_each(checks::mention);
        });
    }

    pub fn dry_run_summary(&self, has_no_work: bool, saved_to: Option<&Path>) {
        self.print("summary", json!({"result": "dry-run", "savedPlan": saved_to.map(Path::to_string_lossy)}), || {
            let next = match saved_to {
                Some(path) => format!("Run the saved plan with --plan {}.", path.display()),
                None if has_no_work => "Nothing to change.".to_owned(),
                None => "Leave out --dry-run to roll the cluster.".to_owned(),
            };
            report::result(format!("\nDry run: nothing was changed. {next}"));
        });
    }

    pub fn summary(&self, summary: &Summary, target: &Version, took: Duration, error: Option<&Error>) {
        let Summary { control_planes, kubelets, addons, rechecked, skipped } = summary;
        let fields = json!({
            "result": if error.is_none() { "done" } else { "failed" },
            "version": target, "seconds": took.as_secs(),
            "controlPlanes": control_planes, "kubelets": kubelets, "skipped": skipped,
            "error": error.map(|error| &error.cause),
        });
        let parts = [(control_planes.len(), "control plane"), (kubelets.len(), "kubelet")];
        let parts: Vec<_> = parts.iter().filter(|(done, _)| *done > 0).map(|(done, noun)| count(*done, noun)).collect();
        let did = format!("{} in {} s", parts.join(" and "), took.as_secs());
        self.print("summary", fields, || {
            match (error, parts.is_empty()) {
                (None, false) => report::result(style(format!("\nUpgraded {did}, to {target}.")).green().bold()),
                (None, true) if *addons => report::result(format!("\nUpgraded the add-ons to {target}.")),
                (None, true) if !rechecked.is_empty() => {
                    report::result(format!("\nPassed their gates: {}.", some_of(rechecked)))
                }
                (None, true) => report::result("\nNothing to change."),
                (Some(_), false) => report::result(format!("\nStopped after {did}.")),
                (Some(_), true) => {}
            }
            if !skipped.is_empty() {
                let names = some_of(skipped.iter().map(|(node, reason)| format!("{node} ({reason})")));
                report::result(format!("Skipped {names}. The same command takes them up later."));
            }
        });
    }
}

fn name_of<'a>(activity: Activity<'a>) -> &'a str {
    activity.node.unwrap_or(WHOLE_CLUSTER)
}

fn fields_of(activity: Activity) -> Value {
    json!({"node": name_of(activity), "stage": activity.stage, "version": activity.version})
}

/// Checking and staging get no line for each node, because they run on all nodes at once.
fn label_of(Activity { stage, version, .. }: Activity) -> Option<String> {
    Some(match stage {
        Stage::Check | Stage::Files => return None,
        Stage::ControlPlane => format!("control plane to {version}"),
        Stage::Addons => format!("add-ons to {version}"),
        Stage::Rollout => "wait for the controllers and add-ons".into(),
        Stage::Drain => "drain".into(),
        Stage::Kubelet => format!("kubelet to {version}"),
        Stage::NodeReady => "wait for the Node and its DaemonSet pods".into(),
        Stage::Workloads => "wait for the evicted workloads".into(),
        Stage::HealthCheck => "health check".into(),
    })
}

#[async_trait(?Send)]
impl Observer for Printer {
    fn event(&self, event: Event) {
        match event {
            Event::Started(activity) => self.print("started", fields_of(activity), || {
                let (name, label) = (name_of(activity), label_of(activity));
                self.lines
                    .borrow_mut()
                    .extend(label.map(|label| (name.to_owned(), Task::start(format!("{name}: {label}")))));
            }),
            Event::Waiting(activity, status) => {
                _ = self.lines.borrow().get(name_of(activity)).inspect(|line| line.status(status))
            }
            Event::Ended { activity, took, error } => {
                let mut fields = fields_of(activity);
                fields["seconds"] = ((took.as_secs_f64() * 10.0).round() / 10.0).into();
                fields["error"] = error.map(|error| error.cause.as_str()).into();
                self.print(if error.is_none() { "finished" } else { "failed" }, fields, || {
                    self.lines
                        .borrow_mut()
                        .remove(name_of(activity))
                        .into_iter()
                        .for_each(|line| line.finish(error.is_none()));
                });
            }
            Event::Skipped { node, reason } => self.print("skipped", json!({"node": node, "reason": reason}), || {
                report::warn(format!("skipping {node}: {reason}"));
            }),
            Event::Warning(message) => self.print("warning", json!({"message": message}), || report::warn(message)),
            Event::Finding(finding) => checks::mention(finding),
        }
    }

    async fn confirm(&self, question: &str) -> bool {
        report::confirm(question).await
    }
}
