//! `upgrade apply` and `upgrade node`: from the lock to the last step.

use std::time::Instant;

use super::request::Order;
use super::{preview, recovery};
use crate::api::{Api, WriteMode};
use crate::checks::{self, Finding};
use crate::engine::journal::{Journal, NodeAccess, State};
use crate::engine::machine::ThisMachine;
use crate::engine::{DEFAULT_TIMEOUT, Engine, lease, objects, signals};
use crate::error::{Error, Result};
use crate::fleet::protocol;
use crate::host::Disk;
use crate::model::Version;
use crate::phases::{self, config_fetch, preflight, readiness};
use crate::pipeline::{Command, Discovery, Plan, Request, Upgrade};
use crate::report;

/// What a discovery leads to.
pub struct Proposal<'a> {
    pub upgrade: Upgrade<'a>,
    pub plan: Plan,
    pub findings: Vec<Finding>,
}

impl<'a> Proposal<'a> {
    pub fn new(discovery: &'a Discovery, version: Option<&Version>) -> Result<Self> {
        let settings = config_fetch::settings(&discovery.facts, discovery.request)?;
        let upgrade = Upgrade::new(discovery.request, &discovery.facts, settings, version)?;
        let plan = Plan::make(&phases::ORDER, &upgrade)?;
        let findings = readiness::findings(&upgrade, &plan);
        Ok(Self { upgrade, plan, findings })
    }
}

pub async fn run(order: Order) -> Result<()> {
    let (request, began) = (&order.request, Instant::now());
    if request.dry_run {
        return dry_run(request).await;
    }
    if order.claim.inherited {
        report::copy_status_to(protocol::STATUS);
    }
    let _lock =
        preflight::lock_host(if request.command == Command::Apply { "upgrade apply" } else { "upgrade node" }).await?;
    let has_resumed = recovery::resume(&order).await?;

    let discovery = Discovery::run(&phases::ORDER, request).await?;
    let proposal = Proposal::new(&discovery, request.version.as_ref())?;
    let Proposal { upgrade, plan, findings } = &proposal;
    // Components are still finding their feet just after a resumed run, which has checked them itself.
    if has_resumed && plan.steps.is_empty() {
        report::result(preview::closing(upgrade, began.elapsed()));
        return Ok(());
    }
    preview::introduce(&proposal);
    let (facts, api) = (&discovery.facts, discovery.api()?);
    if !plan.steps.is_empty() {
        order.claim.check(facts.object(&lease::object()), facts.now, facts.control_plane_is_healthy())?;
    }
    checks::enforce(findings)?;
    if request.selection.is_preflight_only() {
        readiness::prepare(upgrade, plan, api, order.pull_policy, order.pulls_at_once).await?;
        report::result("No blocker, and the images are on the node.");
        return Ok(());
    }
    if plan.steps.is_empty() {
        report::result("Nothing to change.");
        return Ok(());
    }
    if order.asks_first {
        report::result(preview::steps(plan, false));
        if !report::confirm(&format!("\nUpgrade this node to {}?", upgrade.target)) {
            return Err(Error::failed("not confirmed; nothing was changed").hint("answer y, or pass --yes"));
        }
    }
    if facts.cluster.is_some() {
        order.claim.take(api, facts.control_plane_is_healthy()).await?;
        order.claim.hold(api, carry_out_under_lease(&order, &discovery, &proposal)).await?;
    } else {
        carry_out(&order, &discovery, &proposal).await?;
    }
    report::result(preview::closing(upgrade, began.elapsed()));
    Ok(())
}

/// Another run may have ended between the discovery and the Lease, and a prompt can stand open for hours.
async fn carry_out_under_lease(order: &Order, discovery: &Discovery<'_>, shown: &Proposal<'_>) -> Result<()> {
    if !order.asks_first && (order.claim.inherited || discovery.facts.api_server_versions().len() <= 1) {
        return carry_out(order, discovery, shown).await;
    }
    let discovery = Discovery::run(&phases::ORDER, &order.request).await?;
    let fresh = Proposal::new(&discovery, order.request.version.as_ref())?;
    checks::enforce(&fresh.findings)?;
    if order.asks_first && preview::steps(&fresh.plan, true) != preview::steps(&shown.plan, true) {
        return Err(Error::refused("the cluster changed while the question stood open; nothing was changed")
            .hint("run the command again to see the new steps"));
    }
    carry_out(order, &discovery, &fresh).await
}

async fn carry_out(
    order: &Order,
    discovery: &Discovery<'_>,
    Proposal { upgrade, plan, .. }: &Proposal<'_>,
) -> Result<()> {
    readiness::prepare(upgrade, plan, discovery.api()?, order.pull_policy, order.pulls_at_once).await?;
    let Some(node) = upgrade.node() else { return Ok(()) };
    let kubeconfig = std::path::absolute(&discovery.kubeconfig).unwrap_or_else(|_| discovery.kubeconfig.clone());
    let access = NodeAccess::of(node, kubeconfig);
    let journal =
        Journal::new(access, upgrade.running.version.clone(), upgrade.target.version.clone(), plan.steps.clone());
    // A roll comes to a control plane several times for one upgrade. By hand, each finished run stands alone.
    let earlier = Journal::load(&Disk::system())?.filter(|last| last.state != State::Done || order.claim.inherited);
    let mut journal = journal.after(earlier);
    let outcome = execute(&mut journal, &order.request).await;
    let undone = journal.undo.iter().flat_map(|entry| entry.step.swaps()).map(|pod| pod.component.name());
    let suspects = report::some_of(undone.filter(|name| order.request.patches.touch(name)));
    outcome.map_err(|error| match error.hint.clone().filter(|_| !suspects.is_empty()) {
        Some(hint) => error.hint(format!("{hint}. This run's patches change {suspects}, so look there first")),
        None => error,
    })
}

pub async fn execute(journal: &mut Journal, request: &Request) -> Result<()> {
    signals::defer()?;
    let machine = ThisMachine::new(&journal.node)?;
    let timeout = request.file.upgrade.timeouts.upgrade_manifests.0.unwrap_or(DEFAULT_TIMEOUT);
    Engine { machine: &machine, timeout }.run(journal, &signals::stop_requested).await
}

async fn dry_run(request: &Request) -> Result<()> {
    recovery::mention_unfinished(request);
    let discovery = Discovery::run(&phases::ORDER, request).await?;
    let proposal = Proposal::new(&discovery, request.version.as_ref())?;
    preview::introduce(&proposal);
    checks::enforce(&proposal.findings)?;
    if let Some(api) = &discovery.api {
        rehearse_writes(&proposal.plan, api).await?;
    }
    report::result(preview::dry_run(&proposal));
    Ok(())
}

/// The client is wrapped in the dry run's fake, so these go through the real code and no further.
async fn rehearse_writes(plan: &Plan, api: &Api) -> Result<()> {
    for step in &plan.steps {
        objects::put(api, step, WriteMode::Store).await?;
    }
    Ok(())
}
