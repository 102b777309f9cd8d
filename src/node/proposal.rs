//! A node's planned steps together with the findings of its checks.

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
        let findings = readiness::findings(&upgrade, &plan);
        Ok(Self { upgrade, plan, findings })
    }
}
