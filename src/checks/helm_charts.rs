//! Checks for Helm releases whose chart's `kubeVersion` excludes the target.

use super::{CheckContext, Findings};
use crate::facts::helm::ChartConstraint;
use crate::model::constraint::Constraint;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let (running, target) = (context.running, &context.destination.version);
    let Some(cluster) = context.cluster().filter(|_| context.goal.is_upgrade() && running != target) else { return };
    for ChartConstraint { release, chart, kube_version } in
        findings.scanned(&cluster.chart_constraints, "Helm releases")
    {
        let subject = format!("the Helm release {release} has the chart {chart}, whose kubeVersion {kube_version:?}");
        let fix = format!("first upgrade that release to a chart that supports {target}");
        match Constraint::parse(kube_version) {
            None => {
                findings.unchecked(format!("{subject} is not a version constraint"), "see that chart's documentation")
            }
            Some(constraint) if constraint.allows(target) => {}
            Some(constraint) if constraint.allows(running) => {
                findings.block(format!("{subject} excludes {target}"), fix)
            }
            Some(_) => findings.warn(format!("{subject} excludes {target}, as it already does {running}"), fix),
        }
    }
}
