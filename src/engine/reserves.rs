//! Sets disk space aside before a run's first change, so that the run can be undone even if the disk fills.

use std::path::PathBuf;

use super::journal::{Entry, Journal};
use crate::error::Result;
use crate::host::Disk;
use crate::model::{Component, Step, paths};

/// Added to twice the size of a text, which grows when it is serialised again or gets the interim annotation.
const MARGIN_BYTES: usize = 16 << 10;

/// Each file that a step replaces, with the size of its text and how often the step and its undo may write it.
fn replaced_files(step: &Step) -> Vec<(PathBuf, usize, usize)> {
    match step {
        Step::WriteFile { path, before: Some(before), after } => {
            vec![(path.clone(), before.len().max(after.as_ref().map_or(0, String::len)), 2)]
        }
        Step::SetServer { path, .. } => vec![(path.clone(), MARGIN_BYTES, 2)],
        // A swap writes a manifest up to three times, and so does its undo.
        _ => {
            let pods = step.swaps().iter();
            pods.map(|pod| (pod.component.manifest(), pod.before.len().max(pod.after.len()), Disk::MAX_RESERVES))
                .collect()
        }
    }
}

pub fn allocate(disk: &Disk, journal: &Journal) -> Result<()> {
    // The journal uses its reserves twice: as an undo begins, and as the run ends.
    let own = (paths::JOURNAL.into(), serde_json::to_string_pretty(journal).map_or(0, |text| text.len()), 2);
    let mut files = journal.unfinished().flat_map(|entry| replaced_files(&entry.step)).chain([own]);
    files.try_for_each(|(path, bytes, writes)| disk.reserve(path, 2 * bytes + MARGIN_BYTES, writes))
}

pub fn release(disk: &Disk, journal: &Journal) {
    let steps = journal.steps.iter().chain(&journal.undo).flat_map(|Entry { step, .. }| replaced_files(step));
    // The manifests are always included, in case an earlier run was given up with its reserves in place.
    let always = Component::ALL.map(Component::manifest).into_iter().chain([paths::JOURNAL.into()]);
    steps.map(|(path, ..)| path).chain(always).for_each(|path| disk.release_reserves(path));
}
