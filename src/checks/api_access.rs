//! Stops a command that works while the API is down from mistaking a rejected kubeconfig for an outage. The server is
//! up then, so it may be another cluster's, or another run may hold its Lease.

use super::Finding;
use crate::error::Error;

pub const CHECK: &str = "APIAccess";

/// The finding for a call that failed on TLS, authentication or authorization.
pub fn finding(error: &Error, ignored: &[String]) -> Finding {
    let fix = format!(
        "{}. If this command is what repairs that, and no other run is in progress, pass \
         --ignore-preflight-errors={CHECK}",
        error.hint.as_deref().unwrap_or("check the kubeconfig")
    );
    Finding::blocker(CHECK, format!("the API server answers, but this kubeconfig does not work: {error}"), fix)
        .unless_ignored_by_name(ignored)
}
