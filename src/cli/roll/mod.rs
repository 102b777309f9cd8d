//! `upgrade cluster`: turns its flags into a roll.

mod preview;
mod printer;

use std::time::Instant;

use self::printer::Printer;
use super::args::cluster::{Blocked, Cluster, Stream};
use super::request;
use crate::api::Api;
use crate::cluster::Context;
use crate::cluster::events::Reporter;
use crate::cluster::health_check::{HealthCheck, ShellCommand};
use crate::cluster::options::Options;
use crate::cluster::roll::{self, Roll};
use crate::cluster::saved_plan::SavedPlan;
use crate::error::{Error, Result};
use crate::host::Disk;
use crate::report;
use crate::transport::ssh::Ssh;
use crate::transport::{agent_binary, read_addresses};

pub async fn run(args: Cluster) -> Result<()> {
    let (began, saved) = (Instant::now(), args.plan.as_deref().map(SavedPlan::read).transpose()?);
    let options = options(&args, saved.as_ref())?;
    let (inputs, warnings) = options.read_inputs(args.dry_run)?;
    warnings.iter().for_each(report::warn);
    request::warn_of_misspelt_checks(&inputs.ignored_checks);
    let (transport, source) = (ssh(&args)?, args.source.open()?);
    let api = roll::prepare_api(Api::connect(&args.kubeconfig.resolve()).await?, args.dry_run).await?;

    let (printer, health_check) =
        (Printer::new(args.output == Stream::Json), args.health_check.clone().map(ShellCommand));
    let context = Context {
        options: &options,
        inputs: &inputs,
        health_check: health_check.as_ref().map(|check| check as &dyn HealthCheck),
        api,
        transport: &transport,
        source: &source,
        cache: &args.source.cache(),
        reporter: Reporter::new(&printer),
    };
    let is_empty = std::cell::Cell::new(false);
    let show = |preview: &crate::cluster::preview::Preview| {
        is_empty.set(preview.plan.batches.is_empty());
        printer.preview(preview, &inputs);
    };
    let roll = Roll { context, saved: saved.as_ref(), show: &show };
    if args.dry_run {
        roll.dry_run(args.save_plan.as_deref()).await?;
        printer.dry_run_summary(is_empty.get(), args.save_plan.as_deref());
        return Ok(());
    }
    let outcome = roll.run(!args.yes).await?;
    printer.summary(&roll.context.reporter.summary.take(), &options.target, began.elapsed(), outcome.as_ref().err());
    outcome
}

/// Takes each option from its flag, or else from the saved plan or the defaults.
fn options(args: &Cluster, saved: Option<&SavedPlan>) -> Result<Options> {
    let base = saved.map(|saved| saved.options.clone()).or(args.version.clone().map(Options::new));
    let base = base.ok_or_else(|| Error::failed("no target version was given"))?;
    fn given_or<T: Clone>(given: &[T], base: Vec<T>) -> Vec<T> {
        if given.is_empty() { base } else { given.to_vec() }
    }
    Ok(Options {
        target: args.version.clone().unwrap_or(base.target),
        via: args
            .via
            .iter()
            .chain(base.via.iter().filter(|old| args.via.iter().all(|new| new.minor() != old.minor())))
            .cloned()
            .collect(),
        node_selector: args.node_selector.clone().or(base.node_selector),
        max_unavailable: args.max_unavailable.unwrap_or(base.max_unavailable),
        skip_patch_drains: args.skip_patch_drains || base.skip_patch_drains,
        evict_unmanaged_pods: args.evict_unmanaged_pods || base.evict_unmanaged_pods,
        drain_timeout: args.drain_timeout.unwrap_or(base.drain_timeout),
        pause: args.pause.unwrap_or(base.pause),
        defer_blocked_drains: args
            .on_blocked_drain
            .map_or(base.defer_blocked_drains, |action| action == Blocked::Defer),
        config: args.config.clone().or(base.config),
        patches: args.patches.clone().or(base.patches),
        reconfigure: args.reconfigure || base.reconfigure,
        on_conflict: args.on_conflict.map_or(base.on_conflict, Into::into),
        ignore_preflight_errors: given_or(&args.checks.ignore_preflight_errors, base.ignore_preflight_errors),
    })
}

fn ssh(args: &Cluster) -> Result<Ssh> {
    args.ssh_config.as_ref().map(|file| Disk::system().require(file)).transpose()?;
    let addresses = args.node_addresses.as_deref().map(read_addresses).transpose()?.unwrap_or_default();
    let ssh =
        Ssh::new(args.ssh_config.clone(), args.ssh_user.clone(), addresses, agent_binary::collect(&args.node_binary)?);
    Ok(if args.dry_run { ssh.for_dry_run() } else { ssh })
}
