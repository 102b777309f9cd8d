//! A node's planned steps together with the findings of its checks.

use super::later_hops;
use crate::checks::Finding;
use crate::error::Result;
use crate::facts::Facts;
use crate::model::Version;
use crate::phases::{self, config_fetch, readiness};
use crate::pipeline::{Plan, Request, Upgrade};

pub struct Proposal<'a> {
    pub upgrade: Upgrade<'a>,
    pub plan: Plan,
    pub findings: Vec<Finding>,
}

impl<'a> Proposal<'a> {
    /// Plans and checks with no I/O. Without a `version`, the command's default target is used.
    pub fn new(request: &'a Request, facts: &'a Facts, version: Option<&Version>) -> Result<Self> {
        let upgrade = Upgrade::new(request, facts, config_fetch::settings(facts, request)?, version)?;
        let plan = Plan::make(&phases::ORDER, &upgrade)?;
        let mut findings = readiness::findings(&upgrade, &plan);
        findings.splice(0..0, later_hops::findings(&upgrade, &plan, &findings));
        Ok(Self { upgrade, plan, findings })
    }

    /// Adds what the target's own binaries say of the flags and feature gates, where the tables have not said it.
    pub async fn checked_by_binaries(mut self) -> Self {
        for finding in readiness::findings_of_binaries(&self.upgrade, &self.plan).await {
            if self.findings.iter().all(|known| known.message != finding.message) {
                self.findings.push(finding);
            }
        }
        self
    }
}
