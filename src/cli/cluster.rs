//! `upgrade cluster`: from flags to a roll.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::args::cluster::{Blocked, Cluster, Stream};
use super::args::shared::{Connection, Generation, Side};
use super::request;
use crate::api::{Api, kubeconfig};
use crate::engine::lease::Claim;
use crate::error::{Error, Result};
use crate::fleet::events::Events;
use crate::fleet::protocol::INPUTS;
use crate::fleet::ssh::{self, Ssh};
use crate::fleet::{Options, Roll, binary};
use crate::host::Disk;
use crate::kubeadm::release::Release;
use crate::pipeline::Command;
use crate::report::Task;
use crate::yaml;

/// Long enough for the only API server to be swapped, or to be put back.
const API_PATIENCE: Duration = Duration::from_secs(120);

pub async fn run(args: Cluster) -> Result<()> {
    let target = Release::target(&args.version)?.version;
    if let Some(stray) = args.via.iter().find(|via| via.minor() >= target.minor()) {
        return Err(Error::failed(format!("--via {stray} is not on the way to {target}"))
            .hint("name releases of the minors in between"));
    }
    args.ssh_config.as_ref().map(|file| Disk::system().require(file)).transpose()?;
    let (inputs, arguments, ignored_checks) = for_nodes(&args)?;
    let addresses = args.node_addresses.as_deref().map(ssh::read_addresses).transpose()?.unwrap_or_default();
    let (agents, source) = (binary::collect(&args.node_binary)?, args.source.open()?);

    let mut api = Api::connect(&args.kubeconfig.unwrap_or_else(kubeconfig::of_the_user)).await?;
    if args.dry_run {
        api = api.dry_run();
    } else {
        let is_away = api.time().await.is_err();
        api = api.with_retry_timeout(API_PATIENCE);
        if is_away {
            crate::report::note(format!(
                "{} does not answer; waiting up to two minutes, in case it is restarting.",
                api.server()
            ));
            Task::run("wait for the API", async |_| api.time().await).await?;
        }
    }
    let options = Options {
        target,
        via: args.via,
        dry_run: args.dry_run,
        asks_first: !args.yes,
        node_selector: args.node_selector,
        max_unavailable: args.max_unavailable,
        drain_timeout: args.drain_timeout,
        defers_blocked: args.on_blocked_drain == Blocked::Defer,
        evicts_unmanaged: args.evict_unmanaged_pods,
        skips_patch_drains: args.skip_patch_drains,
        health_check: args.health_check,
        pause: args.pause,
        ignored_checks,
        inputs,
        arguments,
        cache: args.source.cache(),
    };
    let (ssh, events) = (
        Ssh { config: args.ssh_config, user: args.ssh_user, addresses },
        Events { as_json: args.output == Stream::Json },
    );
    Roll {
        options,
        api,
        ssh,
        source,
        agents,
        events,
        claim: Claim::of_this_host("a roll from"),
        progress: Default::default(),
    }
    .run()
    .await
}

type ForNodes = (BTreeMap<PathBuf, String>, Vec<String>, Vec<String>);

/// The files and flags that every node gets, and the ignored checks. The files are judged here first, once.
fn for_nodes(args: &Cluster) -> Result<ForNodes> {
    let generation = Generation { config: args.config.clone(), patches: args.patches.clone(), ..Generation::default() };
    let mut request = request::base(Command::Apply, Some(args.version.clone()), Connection::default(), generation)?;
    request::add_checks(&mut request, &args.checks);
    if request.file.upgrade.apply.dry_run == Some(true) && !args.dry_run {
        return Err(Error::invalid(format!("{} asks for a dry run", request.file.name))
            .hint("pass --dry-run, or take dryRun out of the file"));
    }
    let (disk, mut inputs) = (Disk::system(), BTreeMap::new());
    let mut arguments = vec!["--dry-run=false".to_owned(), format!("--patches={INPUTS}/patches")];
    if let Some(file) = &args.config {
        // An InitConfiguration describes one node, and holds tokens.
        let mut documents = yaml::parse_all(&disk.require(file)?, &request.file.name)?;
        documents.retain(|document| {
            document["kind"] == "UpgradeConfiguration" || document["kind"] == "ClusterConfiguration"
        });
        if !documents.is_empty() {
            inputs
                .insert("config.yaml".into(), documents.iter().map(yaml::to_string).collect::<Vec<_>>().join("---\n"));
            arguments.push(format!("--config={INPUTS}/config.yaml"));
        }
    }
    if let Some(folder) = &request.patch_folder {
        for file in
            request::patch_files(folder)?.iter().filter(|file| request.patches.came_from(&file.to_string_lossy()))
        {
            inputs.insert(Path::new("patches").join(file.strip_prefix(folder).unwrap_or(file)), disk.require(file)?);
        }
    }
    arguments.extend(request.ignored_checks.iter().map(|name| format!("--ignore-preflight-errors={name}")));
    arguments.extend(args.on_conflict.map(|side| {
        format!("--on-conflict={}", if matches!(side, Side::KeepLocal) { "keep-local" } else { "use-config" })
    }));
    Ok((inputs, arguments, request.ignored_checks))
}
