//! The write-ahead record of a run. docs/automation.md describes the stored form, which is a promise.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Context, Error, Result};
use crate::host::Disk;
use crate::model::{Component, Step, Version, paths};

const FORMAT: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    format: u64,
    pub state: State,
    pub node: NodeAccess,
    pub from: Version,
    pub to: Version,
    pub started: Timestamp,
    pub updated: Timestamp,
    /// Why the run failed, or why it is turning back.
    pub error: Option<String>,
    pub steps: Vec<Entry>,
    /// Once this has entries, they are what is left to do.
    pub undo: Vec<Entry>,
}

/// What it takes to work on the node without asking the API.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeAccess {
    pub name: String,
    pub cri_socket: String,
    pub kubeconfig: PathBuf,
}

impl NodeAccess {
    pub fn of(node: &crate::facts::Node, kubeconfig: PathBuf) -> Self {
        Self { name: node.name.clone(), cri_socket: node.cri_socket.clone(), kubeconfig }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// Running or interrupted: the host lock tells which.
    Open,
    Done,
    Failed,
    RolledBack,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub progress: Progress,
    pub step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Progress {
    Pending,
    Started,
    Done,
}

fn pending(steps: Vec<Step>) -> Vec<Entry> {
    steps.into_iter().map(|step| Entry { progress: Progress::Pending, step }).collect()
}

impl Journal {
    pub fn new(node: NodeAccess, from: Version, to: Version, steps: Vec<Step>) -> Self {
        let (started, steps) = (Timestamp::now(), pending(steps));
        Self {
            format: FORMAT,
            state: State::Open,
            node,
            from,
            to,
            started,
            updated: started,
            error: None,
            steps,
            undo: vec![],
        }
    }

    /// Takes over what an earlier attempt at the same upgrade, or an earlier part of it, achieved, so that a
    /// rollback undoes both.
    pub fn after(mut self, earlier: Option<Self>) -> Self {
        let is_continued = |earlier: &Self| match earlier.state {
            // With more than one step to undo, it was a rollback that failed.
            State::Failed => earlier.undo.len() <= 1,
            State::Done => self.from == self.to,
            State::Open | State::RolledBack => false,
        };
        if let Some(earlier) = earlier.filter(|earlier| earlier.to == self.to && is_continued(earlier)) {
            let is_overtaken = |file: &PathBuf, left: &Option<String>| {
                let first = self.steps.iter().find_map(|entry| match &entry.step {
                    Step::WriteFile { path, before, .. } if path == file => Some(before),
                    _ => None,
                });
                first.is_some_and(|found| found != left)
            };
            let undone: Vec<_> =
                earlier.undo.iter().flat_map(|entry| entry.step.swaps()).map(|pod| pod.component).collect();
            let lasting = earlier.steps.into_iter().filter_map(|mut entry| match (entry.progress, &mut entry.step) {
                (_, Step::WriteFile { path, after, .. }) if is_overtaken(path, after) => None,
                (Progress::Done, _) => Some(entry),
                (Progress::Started, Step::SwapPods { pods, .. }) if !undone.is_empty() => {
                    pods.retain(|pod| !undone.contains(&pod.component));
                    (!pods.is_empty()).then_some(Entry { progress: Progress::Done, ..entry })
                }
                _ => None,
            });
            let lasting: Vec<_> = lasting.collect();
            self.steps.splice(0..0, lasting);
            (self.from, self.started) = (earlier.from, earlier.started);
        }
        self
    }

    pub fn load(disk: &Disk) -> Result<Option<Self>> {
        let Some(text) = disk.read(paths::JOURNAL)? else { return Ok(None) };
        let damaged = |error: serde_json::Error| {
            Error::failed(format!("{} is damaged at line {}", paths::JOURNAL, error.line()))
                .hint("check the control plane by hand (docs/recovery.md), then move that file away")
        };
        let format = serde_json::from_str::<Value>(&text).map_err(damaged)?["format"].as_u64();
        if format > Some(FORMAT) {
            return Err(Error::failed(format!("{} was written by a newer kubewinch", paths::JOURNAL))
                .hint("use that kubewinch, or a later one"));
        }
        serde_json::from_str(&text).map(Some).map_err(damaged)
    }

    pub fn save(&mut self, disk: &Disk) -> Result<()> {
        self.updated = Timestamp::now();
        disk.write(paths::JOURNAL, &(serde_json::to_string_pretty(self).context(paths::JOURNAL)? + "\n"), 0o600)
    }

    /// Ends the run, and passes its error on.
    pub fn close(&mut self, disk: &Disk, state: State, error: Option<Error>) -> Result<()> {
        (self.state, self.error) = (state, error.as_ref().map(|error| error.cause.clone()));
        let saved = self.save(disk);
        error.map_or(saved, Err)
    }

    pub fn start_undo(&mut self, steps: Vec<Step>, cause: Option<String>) {
        (self.state, self.undo, self.error) = (State::Open, pending(steps), cause);
    }

    pub fn is_undoing(&self) -> bool {
        !self.undo.is_empty()
    }

    /// The steps of the direction in which the run is going.
    pub fn course(&self) -> &[Entry] {
        if self.is_undoing() { &self.undo } else { &self.steps }
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Entry> {
        self.course().iter().filter(|entry| entry.progress != Progress::Done)
    }

    pub fn next_entry(&self) -> Option<&Entry> {
        self.unfinished().next()
    }

    /// Sets the progress of the next entry.
    pub fn mark(&mut self, progress: Progress) {
        let course = if self.undo.is_empty() { &mut self.steps } else { &mut self.undo };
        if let Some(entry) = course.iter_mut().find(|entry| entry.progress != Progress::Done) {
            entry.progress = progress;
        }
    }

    /// Whether the new API server has been ready, and so may have stored what the old one cannot read.
    pub fn is_committed(&self) -> bool {
        let done = self.steps.iter().filter(|entry| entry.progress == Progress::Done);
        done.flat_map(|entry| entry.step.swaps()).any(|pod| pod.component == Component::ApiServer)
    }

    pub fn has_served_a_new_minor(&self) -> bool {
        self.is_committed() && self.from.minor() < self.to.minor()
    }

    /// A file that the rest of the run would replace, and that someone else has changed meanwhile.
    pub fn file_changed_by_others(&self, disk: &Disk) -> Option<PathBuf> {
        super::files::first_changed_by_others(disk, self.unfinished().map(|entry| &entry.step))
    }
}
