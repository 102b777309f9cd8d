//! Warns about PodDisruptionBudgets that allow no eviction, because they block the drain before a kubelet upgrade.

use super::{CheckContext, Findings};
use crate::report::some_of;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(budgets) = context.cluster().and_then(|cluster| findings.given(&cluster.blocked_budgets)) else { return };
    for budget in budgets {
        let pods = some_of(
            budget.pods.iter().filter(|(_, node)| !node.is_empty()).map(|(pod, node)| format!("{pod} on {node}")),
        );
        let pods = if pods.is_empty() { pods } else { format!(" of {pods}") };
        findings.warn(
            format!("PodDisruptionBudget {} allows no eviction{pods}, so a drain would be blocked", budget.name),
            "add a replica, fix the pods that are not ready, or relax the PodDisruptionBudget",
        );
    }
}
