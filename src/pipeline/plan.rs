//! The plan for one node: the steps, merges and images that the planning phases produce.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Upgrade;
use crate::checks::Finding;
use crate::facts::Node;
use crate::kubeadm::addons::Addon;
use crate::kubeadm::merge::{Edit, Policy, Sides, merge};
use crate::kubeadm::{manifest, rbac};
use crate::model::{ObjectRef, Step};

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Each phase, with the index of its first step.
    starts: Vec<(&'static str, usize)>,
    pub merges: Vec<Merge>,
    /// Messages for the operator about what the plan does not change, and why.
    pub notes: Vec<String>,
    /// What a phase was asked to do and cannot. These stop the run even if preflight is skipped.
    pub blockers: Vec<Finding>,
    /// Why no stand-in API server is used, if one was asked for or the only API server is replaced.
    pub no_stand_in: Option<String>,
    pub images: BTreeSet<String>,
    /// A new pod of each add-on whose pods are replaced, by this run or by that of the last control plane.
    pub addon_pods: Vec<(Addon, Value)>,
}

/// One file or object in which local edits were found.
pub struct Merge {
    pub subject: String,
    /// Its name among kubeadm's patch targets.
    pub patch_target: &'static str,
    /// What kubeadm would generate without patches.
    pub generated: Value,
    pub merged: Value,
    pub edits: Vec<Edit>,
}

impl Plan {
    pub(super) fn begin(&mut self, phase: &'static str) {
        self.starts.push((phase, self.steps.len()));
    }

    /// Inserts a step at the start of the plan.
    pub fn prepend(&mut self, step: Step) {
        self.steps.insert(0, step);
        self.starts.iter_mut().skip(1).for_each(|(_, start)| *start += 1);
    }

    pub fn by_phase(&self) -> impl Iterator<Item = (&'static str, &[Step])> {
        let ends = self.starts.iter().skip(1).map(|(_, start)| *start).chain([self.steps.len()]);
        self.starts.iter().zip(ends).map(|((phase, start), end)| (*phase, &self.steps[*start..end]))
    }

    /// Returns the result of a three-way merge, and records the local edits so that they can be reported.
    pub fn merge(&mut self, subject: impl ToString, patch_target: &'static str, sides: Sides, policy: Policy) -> Value {
        let generated = sides.unpatched.clone();
        let merged = merge(sides, policy);
        if !merged.edits.is_empty() {
            let subject = subject.to_string();
            self.merges.push(Merge {
                subject,
                patch_target,
                generated,
                merged: merged.document.clone(),
                edits: merged.edits,
            });
        }
        merged.document
    }

    pub fn need_images_of(&mut self, pod: &Value) {
        self.images.extend(manifest::images(pod).map(str::to_owned));
    }

    /// Returns the text that a file will have after the steps planned so far.
    pub fn file<'a>(&'a self, node: &'a Node, path: &str) -> Option<&'a str> {
        self.steps.iter().rev().find_map(|step| step.text_for(path.as_ref())).or(node.file(path))
    }

    /// Adds a step that writes the file, unless it would already have this text.
    pub fn write(&mut self, node: &Node, path: &str, text: String) {
        let before = self.file(node, path).map(str::to_owned);
        if before.as_ref() != Some(&text) {
            self.steps.push(Step::WriteFile { path: path.into(), before, after: Some(text) });
        }
    }

    /// Adds a step that creates or updates the API object, unless it is unchanged.
    pub fn put(&mut self, before: Option<&Value>, after: Value) {
        if before != Some(&after) {
            self.steps.push(Step::PutObject { object: ObjectRef::of(&after), before: before.cloned(), after });
        }
    }

    /// Adds steps that create missing RBAC roles and bindings, and that add missing permissions to existing ones. A
    /// grant that the operator has removed, and that the cluster works without, is only listed.
    pub fn grant(&mut self, upgrade: &Upgrade, objects: Vec<Value>) {
        for wanted in objects.into_iter().filter(|_| upgrade.request.plans_grants()) {
            let live = upgrade.facts.object(&ObjectRef::of(&wanted));
            let (wanted, removed) = match upgrade.request.policy {
                Policy::Reset => (Some(wanted), Vec::new()),
                _ => rbac::without_removed_grants(live, wanted),
            };
            self.notes
                .extend(removed.iter().map(|grant| format!("{grant}, which was removed; `kubeadm join` may need it")));
            let Some(wanted) = wanted else { continue };
            self.put(live, live.map_or_else(|| wanted.clone(), |live| rbac::with_missing_grants(live, &wanted)));
        }
    }
}
