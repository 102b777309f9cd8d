//! Describes planned steps as the changes that a roll's preview shows.

use super::protocol::PlannedChange;
use crate::error::{Error, Result};
use crate::host::{binaries, packages};
use crate::model::{Binary, Step, Version};
use crate::report::diff::Change;
use crate::report::indent;

pub fn of_steps<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Result<Vec<PlannedChange>> {
    let mut changes = Vec::new();
    for step in steps.into_iter().filter(|step| step.is_change()) {
        for change in of_step(step)? {
            if !changes.contains(&change) {
                changes.push(change);
            }
        }
    }
    Ok(changes)
}

pub fn without_diff(description: String, subject: String) -> PlannedChange {
    PlannedChange { description, subject, diff: String::new(), cluster_wide: false }
}

fn with_diff(description: String, change: &Change) -> PlannedChange {
    PlannedChange { diff: change.changed_lines().join("\n"), ..without_diff(description, change.subject.clone()) }
}

fn of_step(step: &Step) -> Result<Vec<PlannedChange>> {
    let diffs = Change::all_in(step);
    let described = diffs.iter().map(|change| with_diff(step.describe(), change));
    Ok(match step {
        Step::SwapPods { pods, .. } => {
            let restarted = pods.iter().filter(|pod| pod.before == pod.after);
            let replaced = diffs.iter().map(|change| with_diff(format!("replace {}", change.subject), change));
            replaced
                .chain(restarted.map(|pod| without_diff(format!("restart {}", pod.component), String::new())))
                .collect()
        }
        // The node's name is left out, so that the same change groups across nodes.
        Step::PutObject { object, .. } if object.kind == "Node" => {
            let unnamed =
                |change| PlannedChange { description: "update the Node".into(), subject: "Node".into(), ..change };
            described.map(unnamed).collect()
        }
        Step::PutObject { .. } => described.map(|change| PlannedChange { cluster_wide: true, ..change }).collect(),
        Step::RenewCertificate { leaf, added_names, .. } => {
            let diff: Vec<_> = added_names.iter().map(|name| format!("+{name}")).collect();
            vec![PlannedChange {
                diff: diff.join("\n"),
                ..without_diff(step.describe(), leaf.path.display().to_string())
            }]
        }
        Step::InstallBinaries { version, binaries } => of_binaries(binaries, version)?,
        _ if diffs.is_empty() => vec![without_diff(step.describe(), String::new())],
        _ => described.collect(),
    })
}

fn of_binaries(binaries: &[Binary], version: &Version) -> Result<Vec<PlannedChange>> {
    let of_binary = |binary: &Binary| {
        let path = binary.path.display().to_string();
        match &binary.package {
            Some(package) => without_diff(format!("install package {} {version}", package.name), path),
            None => without_diff(format!("install {version} as {path}"), path),
        }
    };
    let of_repository = |edit: packages::RepositoryEdit| {
        with_diff(format!("update {}", edit.path.display()), &Change::of_files(&edit.path, &edit.before, &edit.after))
    };
    let repositories = packages::repository_edits(&binaries::packages_of(binaries), version)?;
    Ok(binaries.iter().map(of_binary).chain(repositories.into_iter().map(of_repository)).collect())
}

/// Refuses if the steps would edit a file or object in a way that the preview did not show.
pub fn require_previewed(steps: &[Step], previewed: &[PlannedChange]) -> Result<()> {
    let changes = of_steps(steps)?;
    let Some(change) = changes.iter().find(|change| !change.diff.is_empty() && !previewed.contains(change)) else {
        return Ok(());
    };
    let (subject, diff) = (&change.subject, indent(&change.diff, 2));
    Err(Error::refused(format!(
        "[PlanDrift] this change to {subject} was not in the preview, and was not made:\n{diff}"
    ))
    .hint("something was edited after the roll began; run the same command to preview it"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::paths;

    fn write(path: &str, before: &str, after: &str) -> [Step; 1] {
        [Step::WriteFile { path: path.into(), before: Some(before.into()), after: Some(after.into()) }]
    }

    #[test]
    fn nodes_with_different_flags_describe_the_same_edit_identically() {
        let edit = |address: &str| {
            let kept = format!("KUBELET_KUBEADM_ARGS=\"--node-ip={address}");
            of_steps(&write(paths::KUBELET_FLAGS, &format!("{kept} --gone=1\"\n"), &format!("{kept}\"\n"))).unwrap()
        };
        assert_eq!(edit("10.0.0.1"), edit("10.0.0.2"));
        assert_eq!(edit("10.0.0.1")[0].diff, "---gone=1");
    }

    #[test]
    fn a_job_makes_only_edits_that_were_previewed() {
        let config = |before, after| write(paths::KUBELET_CONFIG, before, after);
        let previewed = of_steps(&config("a: 1", "{a: 1, maxPods: 150}")).unwrap();
        assert_eq!(require_previewed(&config("a: 2", "{a: 2, maxPods: 150}"), &previewed), Ok(()));
        let error = require_previewed(&config("a: 1", "{a: 1, maxPods: 7}"), &previewed).unwrap_err();
        assert!(error.cause.contains(paths::KUBELET_CONFIG) && error.cause.contains("+maxPods: 7"), "{error}");
    }
}
