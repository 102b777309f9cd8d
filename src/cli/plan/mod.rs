//! `upgrade plan`.

mod document;
mod text;

use std::time::Duration;

use super::apply::Proposal;
use super::args::shared::Form;
use super::args::upgrade;
use super::{preview, recovery, request};
use crate::assets::Source;
use crate::checks;
use crate::error::{Error, Result};
use crate::kubeadm::release::Release;
use crate::model::Version;
use crate::pipeline::{Command, Discovery, running_version};
use crate::{phases, report};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn run(args: upgrade::Plan) -> Result<()> {
    let mut request = request::base(Command::Plan, args.version, args.connection, args.generation)?;
    request::add_checks(&mut request, &args.checks);
    request::add_targets(&mut request, args.targets);
    request.capture = args.rehearsal.capture;
    recovery::mention_unfinished(&request);
    let asks = request.version.is_none() && !args.offline && request.capture.is_none();
    let source = asks.then(|| args.source.open()).transpose()?;

    let discovery = Discovery::run(&phases::ORDER, &request).await?;
    let running = running_version(&discovery.facts).filter(|_| discovery.facts.cluster.is_some()).ok_or_else(|| {
        Error::failed("a worker's capture holds nothing about the cluster")
            .hint("rehearse it with `kubewinch upgrade node --dry-run --from DIR`")
    })?;
    let offers = match &request.version {
        Some(version) => vec![Release::target(version)?],
        None => newer_releases(&running, source.as_ref()).await,
    };
    let proposal = Proposal::new(&discovery, offers.last().map(|release| &release.version))?;
    proposal.upgrade.settings.warnings.iter().for_each(report::warn);
    preview::configuration(&proposal.upgrade).into_iter().for_each(if args.output.form == Form::Text {
        report::result
    } else {
        report::note
    });
    super::print(args.output.form, &document::build(&proposal, &offers), || text::render(&proposal, &offers));
    if args.strict { checks::enforce(&proposal.findings) } else { Ok(()) }
}

/// The newest patch of the running minor, and of the next.
async fn newer_releases(running: &Version, source: Option<&Source>) -> Vec<Release> {
    let newest = async |known: Release| {
        let Some(source) = source else { return Ok(known) };
        let answer = tokio::time::timeout(LOOKUP_TIMEOUT, source.stable(known.version.minor())).await;
        answer.ok().and_then(|version| Release::find(&version.ok()?)).ok_or(known)
    };
    let candidates =
        Release::all().filter(|known| (running.minor()..=running.minor() + 1).contains(&known.version.minor()));
    let answers = futures::future::join_all(candidates.map(newest)).await;
    if answers.iter().any(Result::is_err) {
        report::note("note: the release source did not answer, so the newest versions are from the built-in tables");
    }
    let releases = answers.into_iter().map(|answer| answer.unwrap_or_else(|known| known));
    releases.filter(|release| release.version > *running && Release::target(&release.version).is_ok()).collect()
}
