//! The hidden `agent` command, through which a roll's coordinator talks to its copy on a node.

use clap::Parser;
use serde_json::{Value, json};

use super::apply::Proposal;
use super::args::{Agent, Cli, Command as Line, upgrade};
use super::{recovery, request};
use crate::checks::{Finding, Severity};
use crate::engine::journal::{Journal, State};
use crate::error::{Context, Error, Result};
use crate::fleet::agent::{self, programs, unit};
use crate::fleet::protocol::{Call, ControlPlane, Description, MARK};
use crate::host::Disk;
use crate::kubeadm::merge::Outcome;
use crate::kubeadm::release::Release;
use crate::model::{Component, Image, Version};
use crate::phases::{self, preflight};
use crate::pipeline::{Command, Discovery};
use crate::report::{self, edits};

pub async fn run(role: Agent) -> Result<()> {
    preflight::require_root()?;
    if matches!(role, Agent::Work) {
        return unit::work().await;
    }
    let reply = answer().await.map_err(|error| (error.cause, error.hint));
    report::result(format!("{MARK}{}", json!(reply)));
    Ok(())
}

async fn answer() -> Result<Value> {
    Ok(match serde_json::from_reader(std::io::stdin()).context("the coordinator's call")? {
        Call::Describe { target, hops, inputs, arguments } => {
            unit::await_idle().await?;
            agent::store_inputs(&inputs)?;
            json!(describe(target, &hops, arguments).await?)
        }
        Call::Stage { images, releases } => {
            json!(agent::stage(&preflight::read_node().await?.cri_socket, &images, &releases).await?)
        }
        Call::Run { id, job } => json!(unit::run(id, job).await?),
    })
}

async fn describe(target: Version, hops: &[Version], arguments: Vec<String>) -> Result<Description> {
    let words = ["kubewinch", "upgrade", "node"].map(String::from).into_iter().chain(arguments);
    let Line::Upgrade(line) = Cli::try_parse_from(words).context("the coordinator's flags")?.command else {
        unreachable!("fixed above")
    };
    let upgrade::Command::Node(args) = *line else { unreachable!("fixed above") };
    let mut request = request::for_node(args)?.request;
    (request.command, request.version) = (Command::Check, Some(target));
    request.via = hops.first().cloned();

    let discovery = Discovery::run(&phases::ORDER, &request).await?;
    let proposal = Proposal::new(&discovery, request.version.as_ref())?;
    let (installed, mut findings) = programs::find().await;
    let last = Journal::load(&Disk::system())?;
    let is_open = last.as_ref().is_some_and(|last| last.state == State::Open);
    // The coordinator rolls kubelets before they get too old. An interrupted run is finished before anything is judged.
    let matters =
        |found: &&Finding| !is_open && found.check != "KubeletVersionSkew" && found.severity != Severity::Unchecked;
    findings.extend(proposal.findings.iter().filter(matters).cloned());
    findings.extend(last.as_ref().and_then(recovery::fate_if_unfinished).map(|fate| Finding {
        severity: Severity::Warning,
        ..Finding::blocker("LastRun", fate, "see `kubewinch upgrade status` there")
    }));
    let unfinished =
        last.filter(|last| is_open || (last.state == State::Failed && last.is_committed())).map(|last| last.to);
    let kept = proposal.plan.merges.iter().flat_map(|merge| {
        merge
            .edits
            .iter()
            .filter(|edit| edit.outcome == Outcome::Kept)
            .map(|edit| format!("{}: {}", merge.subject, edits::summary(edit)))
    });
    let version = proposal.upgrade.running.version.clone();
    let unfinished = unfinished.filter(|to| is_open || *to == version);
    Ok(Description {
        findings,
        unpackaged: installed
            .into_iter()
            .filter(|program| program.package.is_none())
            .map(|program| program.name)
            .collect(),
        kept_edits: kept.collect(),
        changes_addons: phases::addon::is_pending(&proposal.upgrade, &proposal.plan),
        control_plane: discovery
            .facts
            .cluster
            .is_some()
            .then(|| Ok::<_, Error>(ControlPlane { version, unfinished, images: images(&proposal, hops)? }))
            .transpose()?,
    })
}

/// The first hop's images are known exactly. Later hops use the same repositories.
fn images(Proposal { upgrade, plan, .. }: &Proposal, hops: &[Version]) -> Result<Vec<String>> {
    let mut images = plan.images.clone();
    for hop in hops.iter().filter(|hop| **hop > upgrade.target.version) {
        let hop = Release::target(hop)?;
        for image in plan
            .images
            .iter()
            .map(|image| Image::parse(image))
            .filter(|image| image.version().as_ref() == Some(&upgrade.target.version))
        {
            images.insert(format!("{}:{}", image.repository, hop.version.tag()));
        }
        let etcd = upgrade
            .node()
            .and_then(|node| node.manifest(Component::Etcd).ok())
            .filter(|_| upgrade.request.etcd_upgrade);
        let wanted = upgrade.config().image(Component::Etcd, &hop);
        let is_due = |running: Image| {
            running.repository == Image::parse(&wanted).repository
                && running.version() < Image::parse(&wanted).version()
        };
        images.extend(etcd.is_some_and(|etcd| is_due(Image::parse(etcd.image()))).then(|| wanted.clone()));
    }
    Ok(images.into_iter().collect())
}
