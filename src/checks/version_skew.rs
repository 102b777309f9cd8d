//! The step from what runs to the target, and the distance between control planes.

use super::{CheckContext, Findings, Severity};

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(cluster) = context.cluster() else { return };
    findings.given(&cluster.pods);
    let (running, target, allow) = (context.running, &context.target.version, context.allow);
    let forceable = if allow.force { Severity::Warning } else { Severity::Blocker };
    if target.minor() < running.minor() {
        let fix =
            "use `kubewinch upgrade rollback`, or --force; objects that the newer release stored may be unreadable";
        findings.add(forceable, format!("{target} is a minor older than the running {running}"), fix);
    } else if target.numbers() < running.numbers() {
        let fix = format!("check the version; `kubewinch upgrade cluster {target}` takes the kubelets back first");
        findings.warn(format!("{target} is a downgrade from the running {running}"), fix);
    }
    match target.pre_release() {
        "" => {}
        _ if allow.experimental => {}
        stage if stage.starts_with("rc") && allow.release_candidates => {}
        stage if stage.starts_with("rc") => findings.add(
            forceable,
            format!("{target} is a release candidate"),
            "pass --allow-release-candidate-upgrades",
        ),
        _ => findings.add(forceable, format!("{target} is a pre-release"), "pass --allow-experimental-upgrades"),
    }
    for (node, version) in context.facts.api_server_versions() {
        if !context.is_here(node) && version.minor().abs_diff(target.minor()) > 1 {
            findings.block(
                format!("the API server on {node} is at {version}, more than a minor from {target}"),
                "bring every control plane to one version first, with `kubewinch upgrade node`",
            );
        }
    }
}
