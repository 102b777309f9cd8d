//! The text that describes one node's plan.

use std::time::Duration;

use console::style;

use super::proposal::Proposal;
use crate::api::Api;
use crate::checks;
use crate::kubeadm::merge::Outcome;
use crate::kubeadm::release::Release;
use crate::model::Step;
use crate::pipeline::{Command, Plan, Upgrade};
use crate::report::diff::{Change, coloured};
use crate::report::{self, count, edits, fold, section};
use crate::{redact, yaml};

/// Prints the node, the versions, what is left alone, and the warnings.
pub fn introduce(Proposal { upgrade, plan, findings }: &Proposal) {
    if let Some(node) = upgrade.node() {
        let role = if node.control_plane { "control plane" } else { "worker" };
        let change = report::version_change(&upgrade.running.version, &upgrade.target.version, &upgrade.target);
        report::result(format!("{} ({role}): {change}", style(&node.name).bold()));
    }
    report::result(fold(&source(&upgrade.target), 0, 2));
    if let Some(folder) = upgrade.request.patch_folder.as_ref().filter(|_| !upgrade.request.patches.is_empty()) {
        report::result(format!("With the patches in {}", folder.display()));
    }
    configuration(upgrade).into_iter().chain(untouched(plan)).for_each(report::result);
    upgrade.settings.warnings.iter().for_each(report::warn);
    findings.iter().for_each(checks::mention);
}

pub fn source(release: &Release) -> String {
    format!("Planned from {}.", release.source())
}

pub fn configuration(upgrade: &Upgrade) -> Option<String> {
    let mut document = upgrade.request.print_config.then(|| upgrade.config().stored_form(&upgrade.running))?;
    redact::document(&mut document);
    Some(yaml::to_string(&document))
}

/// Lists the local edits that are kept or dropped, and what else the run leaves alone.
pub fn untouched(plan: &Plan) -> Option<String> {
    let mut lines = Vec::new();
    for (title, outcome) in [(edits::KEPT, Outcome::Kept), ("Dropped local edits", Outcome::Dropped)] {
        let of_subject = |merge: &crate::pipeline::Merge| {
            let found: Vec<_> = merge
                .edits
                .iter()
                .filter(|edit| edit.outcome == outcome)
                .map(|edit| format!("    {}", edits::summary(edit)))
                .collect();
            (!found.is_empty()).then(|| format!("  {}\n{}", merge.subject, found.join("\n")))
        };
        lines.extend(section(title, plan.merges.iter().filter_map(of_subject)));
    }
    lines.extend(section("Left alone", plan.notes.iter().map(|note| fold(note, 2, 4))));
    (!lines.is_empty()).then(|| lines.join("\n"))
}

pub fn question(upgrade: &Upgrade, api: &Api) -> String {
    let is_downgrade = upgrade.target.version.numbers() < upgrade.running.version.numbers();
    let verb = if is_downgrade { "Downgrade" } else { "Upgrade" };
    format!("\n{verb} this node of {} to {}?", api.cluster_name(), upgrade.target)
}

/// The steps by phase, with the lines that each changes if asked.
pub fn steps(plan: &Plan, with_diffs: bool) -> String {
    let of_phase = |(phase, steps): (&str, &[Step])| {
        let mut lines = Vec::new();
        let changes: Vec<_> = steps.iter().filter(|step| step.is_change()).collect();
        for group in changes.chunk_by(|a, b| a.renews().is_some() && b.renews().is_some()) {
            let renewed: Vec<_> =
                group.iter().filter_map(|step| step.renews()).map(|leaf| leaf.name.as_str()).collect();
            lines.push(fold(
                &if renewed.len() > 1 {
                    format!("renew certificates {}", renewed.join(", "))
                } else {
                    group[0].describe()
                },
                2,
                4,
            ));
            for change in Change::all_in(group[0]).iter().filter(|_| with_diffs) {
                lines.extend((!group[0].swaps().is_empty()).then(|| format!("    {}", style(&change.subject).dim())));
                lines.extend(change.excerpt(0).iter().map(|line| format!("    {}", coloured(line))));
            }
        }
        section(phase, lines)
    };
    plan.by_phase().filter_map(of_phase).collect::<Vec<_>>().join("\n")
}

pub fn dry_run(Proposal { upgrade, plan, .. }: &Proposal) -> String {
    if plan.steps.is_empty() || upgrade.request.selection.is_preflight_only() {
        return "Nothing to change.".to_owned();
    }
    let absent =
        plan.images.iter().filter(|image| upgrade.node().is_some_and(|node| !node.system.images.contains(*image)));
    let pulls =
        section("preflight", absent.map(|image| format!("  pull {image}"))).map(|text| text + "\n").unwrap_or_default();
    let changes = count(plan.steps.iter().filter(|step| step.is_change()).count(), "change");
    format!("{pulls}{}\n\nDry run: {changes} planned, none made. Leave out --dry-run to make them.", steps(plan, true))
}

/// What was achieved, and what to do next.
pub fn closing(upgrade: &Upgrade, took: Duration) -> String {
    let (target, seconds) = (&upgrade.target.version, took.as_secs_f64());
    let is_in_a_roll = upgrade.request.api_servers_are_upgraded;
    let Some(node) = upgrade.node().filter(|_| upgrade.request.selection.only.is_none() && !is_in_a_roll) else {
        return format!("Done in {seconds:.1} s.");
    };
    let done = if node.control_plane {
        format!("The control plane on {} runs {target}", node.name)
    } else {
        format!("The kubelet's files on {} are ready for {target}", node.name)
    };
    let versions = upgrade.facts.api_server_versions();
    let behind: Vec<_> = versions
        .iter()
        .filter(|(name, version)| **name != node.name && *version != target)
        .map(|(name, _)| name)
        .collect();
    let next = match upgrade.request.command {
        _ if !behind.is_empty() => {
            format!("run `kubewinch upgrade node` on {}, one at a time.", report::some_of(behind))
        }
        _ if node.kubelet.reported.as_ref() == Some(target) => {
            "restart this node's kubelet if its files have changed.".to_owned()
        }
        Command::Node if !node.control_plane => {
            format!("drain this node, install kubelet {target}, restart it and uncordon.")
        }
        _ => format!(
            "roll the kubelets with `kubewinch upgrade cluster {target}`.\n\
             By hand: on each worker, run `kubewinch upgrade node`; then drain each node and install its kubelet."
        ),
    };
    let advice = report::fold_lines(&format!("Next: {next}"));
    format!("\n{} ({seconds:.1} s).\n{advice}", style(done).green().bold())
}
