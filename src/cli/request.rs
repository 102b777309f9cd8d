//! Turns flags and the `--config` file into one request. Flags win.

use std::path::{Path, PathBuf};

use super::args::shared::{Checks, Connection, Generation, Side, Targets};
use super::args::upgrade::{self, Phase};
use crate::checks;
use crate::engine::lease::Claim;
use crate::error::{Error, Kind, Result};
use crate::host::Disk;
use crate::kubeadm::config_file::{ConfigFile, PullPolicy, Section};
use crate::kubeadm::decode::nearest;
use crate::kubeadm::merge::Policy;
use crate::kubeadm::patches::Patches;
use crate::model::{Version, paths};
use crate::pipeline::{Command, Request, Selection};
use crate::{phases, report};

/// A request to `apply` or `node`, with what only carrying it out needs.
pub struct Order {
    pub request: Request,
    pub asks_first: bool,
    pub claim: Claim,
    pub pull_policy: PullPolicy,
    pub pulls_at_once: usize,
}

pub fn base(
    command: Command,
    version: Option<Version>,
    connection: Connection,
    generation: Generation,
) -> Result<Request> {
    let file = generation.config.as_deref().map(config_file).transpose()?.unwrap_or_default();
    if generation.reconfigure && (file.cluster.is_none() || command == Command::Node) {
        return Err(Error::invalid("--reconfigure needs `upgrade apply` and a ClusterConfiguration in --config")
            .hint("store the new configuration from the first control plane; `upgrade node` then reads it"));
    }
    let section = file.section(command_name(command));
    let named =
        [&section.patches.directory, &file.init.patches.directory].into_iter().find(|folder| !folder.is_empty());
    let patch_folder = generation.patches.or(named.map(PathBuf::from));
    let patches = patch_folder.as_deref().map(read_patches).transpose()?.unwrap_or_default();
    file.warnings.iter().chain(&patches.warnings).for_each(report::warn);
    let in_file = || match section.kubernetes_version.as_str() {
        "" if command == Command::Apply => {
            file.cluster.as_ref().map(|cluster| cluster.kubernetes_version.as_str()).filter(|text| !text.is_empty())
        }
        "" => None,
        text => Some(text),
    };
    let in_file = || in_file().map(|text| text.parse().map_err(|error: Error| error.within(&file.name))).transpose();
    Ok(Request {
        command,
        version: if version.is_some() { version } else { in_file()? },
        kubeconfig: connection.kubeconfig,
        node_name: connection.node_name,
        reconfigure: generation.reconfigure,
        patch_folder,
        patches,
        policy: match generation.on_conflict {
            _ if generation.reset_local_edits => Policy::Reset,
            Some(Side::KeepLocal) => Policy::KeepLocal,
            Some(Side::UseConfig) => Policy::UseConfig,
            None => Policy::Stop,
        },
        allow: checks::Allowances {
            pulling: section.image_pull_policy != Some(PullPolicy::Never),
            ..Default::default()
        },
        certificate_renewal: true,
        etcd_upgrade: generation.etcd_upgrade.or(section.etcd_upgrade).unwrap_or(true),
        backup_folder: paths::BACKUPS.into(),
        keep_backups: 1,
        file,
        ..Request::default()
    })
}

fn command_name(command: Command) -> &'static str {
    match command {
        Command::Plan => "plan",
        Command::Diff | Command::Capture => "diff",
        Command::Apply => "apply",
        Command::Node | Command::Check => "node",
    }
}

fn section(request: &Request) -> Section {
    request.file.section(command_name(request.command))
}

pub fn add_checks(request: &mut Request, given: &Checks) {
    let in_file =
        [section(request).ignore_preflight_errors, request.file.init.node_registration.ignore_preflight_errors.clone()];
    request.ignored_checks = given
        .ignore_preflight_errors
        .iter()
        .cloned()
        .chain(in_file.concat())
        .map(|name| name.trim().to_owned())
        .collect();
    // Scripts that were written for kubeadm name checks that kubewinch does not have, so only a near miss is pointed out.
    for name in
        request.ignored_checks.iter().filter(|name| !checks::names().any(|known| known.eq_ignore_ascii_case(name)))
    {
        if let Some(meant) = nearest(name, checks::names()) {
            report::warn(format!("there is no check named {name}; did you mean {meant}?"));
        }
    }
}

pub fn add_targets(request: &mut Request, given: Targets) {
    let section = section(request);
    request.allow.experimental =
        given.allow_experimental_upgrades.or(section.allow_experimental_upgrades).unwrap_or(false);
    request.allow.release_candidates =
        given.allow_release_candidate_upgrades.or(section.allow_rc_upgrades).unwrap_or(false);
    request.print_config = given.print_config.or(section.print_config).unwrap_or(false);
}

pub fn for_apply(args: upgrade::Apply) -> Result<Order> {
    let mut order = order(Command::Apply, args.version, args.run)?;
    let request = &mut order.request;
    add_targets(request, args.targets);
    request.allow.force = args.force.or(section(request).force_upgrade).unwrap_or(false);
    let is_whole = request.selection.only.is_none();
    order.asks_first = is_whole && !request.allow.force && args.yes != Some(true);
    if is_whole && request.version.is_none() {
        return Err(Error::failed("no target version was given")
            .hint("name one, as in `kubewinch upgrade apply v1.34.3`; `upgrade plan` lists them"));
    }
    Ok(order)
}

pub fn for_node(args: upgrade::Node) -> Result<Order> {
    order(Command::Node, None, args.run)
}

fn order(command: Command, mut version: Option<Version>, run: upgrade::Run) -> Result<Order> {
    let mut only = None;
    if let Some(Phase::Phase { mut name, rest }) = run.phase {
        for word in rest {
            match word.parse::<Version>() {
                Ok(given) if command == Command::Apply => version = Some(given),
                _ => name = format!("{name}/{word}"),
            }
        }
        only = Some(phase_name(&name, command)?);
    }
    let mut request = base(command, version, run.connection, run.generation)?;
    let section = section(&request);
    add_checks(&mut request, &run.checks);
    let skipped = run.skip_phases.unwrap_or(section.skip_phases);
    let skipped = skipped.iter().filter(|name| !name.is_empty()).map(|name| phase_name(name, command));
    request.selection = Selection { only, skipped: skipped.collect::<Result<_>>()? };
    request.dry_run = run.dry_run.or(section.dry_run).unwrap_or(false);
    request.capture = run.rehearsal.capture;
    if request.capture.is_some() && !request.dry_run {
        return Err(Error::failed("a capture can only be rehearsed").hint("add --dry-run"));
    }
    request.certificate_renewal = run.certificate_renewal.or(section.certificate_renewal).unwrap_or(true);
    request.backup_folder = std::path::absolute(&run.backup_dir).unwrap_or(run.backup_dir);
    (request.keep_backups, request.api_drain) = (run.keep_backups.into(), run.api_drain);
    Ok(Order {
        request,
        asks_first: false,
        claim: run.lease_holder.map_or_else(|| Claim::of_this_host("node"), |holder| Claim { holder, inherited: true }),
        pull_policy: section.image_pull_policy.unwrap_or_default(),
        pulls_at_once: if section.image_pull_serial == Some(true) { 1 } else { 8 },
    })
}

fn phase_name(given: &str, command: Command) -> Result<String> {
    let name = given.trim().trim_end_matches("/all");
    let known: Vec<_> = phases::ORDER.iter().flat_map(|phase| phase.names(command)).collect();
    if known.iter().any(|phase| phase == name) {
        return Ok(name.to_owned());
    }
    Err(Error::failed(format!("`upgrade {}` has no phase {given}", command_name(command)))
        .hint(format!("the phases are {}", known.join(", "))))
}

fn config_file(path: &Path) -> Result<ConfigFile> {
    let text = Disk::system().require(path).map_err(|error| error.of_kind(Kind::Invalid))?;
    ConfigFile::parse(&path.to_string_lossy(), &text)
}

fn read_patches(folder: &Path) -> Result<Patches> {
    let mut patches = Patches::default();
    for file in patch_files(folder)? {
        patches.add(&file.to_string_lossy(), || {
            Disk::system().require(&file).map_err(|error| error.of_kind(Kind::Invalid))
        })?;
    }
    Ok(patches)
}

/// In lexical order, with subfolders, as kubeadm walks them. Links to folders and hidden folders are not entered.
pub fn patch_files(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Err(Error::invalid(format!("the patches folder {} does not exist", folder.display()))
            .hint("--patches takes a folder"));
    }
    let mut files = Vec::new();
    for entry in Disk::system().list(folder)? {
        if !entry.is_dir() {
            files.push(entry);
        } else if !entry.is_symlink() && !entry.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b".") {
            files.extend(patch_files(&entry)?);
        }
    }
    Ok(files)
}
