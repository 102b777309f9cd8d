//! Checking every node and putting verified files on it. Every role gets them in the same way.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};

use super::Roll;
use super::binary::architecture_of;
use super::events::Stage;
use super::itinerary::Itinerary;
use super::protocol::{Call, Description, Release};
use super::route::{Leg, Member};
use crate::assets::{self, Asset};
use crate::checks::{self, Finding, Severity};
use crate::error::{Error, Result};
use crate::model::Version;
use crate::report::{ProgressCount, Task, count, some_of};

/// Below the ten connections that sshd lets start at once, which matters on a jump host.
const AT_ONCE: usize = 8;
pub const NODE_ACCESS: &str = "NodeAccess";

pub struct Prepared {
    member: Member,
    architecture: String,
    present: Vec<String>,
    /// Nothing of a roll was there before this run.
    pub was_clean: bool,
    pub description: Description,
    pub releases: Vec<Release>,
}

impl Roll {
    pub(super) async fn check_all(&self, involved: Vec<&Member>, of: usize, hops: &[Version]) -> Vec<Finding> {
        let label = match of - involved.len() {
            0 => format!("check {}", count(of, "node")),
            _ => format!("check {} of {of} nodes; the rest are done or left out", involved.len()),
        };
        self.everywhere(label, involved, async |member| self.check(member, hops).await).await
    }

    /// Findings that several nodes share are told once.
    async fn everywhere(
        &self,
        label: String,
        members: Vec<&Member>,
        work: impl AsyncFn(&Member) -> Result<Vec<Finding>>,
    ) -> Vec<Finding> {
        let task = Task::start(label);
        let (gauge, mut nodes) = (ProgressCount::start("", members.len()), BTreeMap::<_, Vec<_>>::new());
        let mut outcomes =
            stream::iter(&members).map(async |member| (&member.name, work(member).await)).buffer_unordered(AT_ONCE);
        while let Some((node, outcome)) = outcomes.next().await {
            gauge.advance();
            let unreached = |error: Error| {
                vec![Finding::blocker(
                    NODE_ACCESS,
                    &error.cause,
                    error.hint.as_deref().unwrap_or("fix this on the node"),
                )]
            };
            for found in outcome.unwrap_or_else(unreached) {
                nodes.entry((found.severity, found.check, found.message, found.fix)).or_default().push(node);
            }
        }
        task.finish(nodes.keys().all(|(severity, ..)| *severity != Severity::Blocker));
        let merge = |((severity, check, message, fix), mut nodes): (_, Vec<_>)| {
            nodes.sort();
            Finding { severity, check, fix, message: format!("{}: {message}", some_of(nodes)) }
        };
        nodes.into_iter().map(merge).collect()
    }

    pub(super) async fn check(&self, member: &Member, hops: &[Version]) -> Result<Vec<Finding>> {
        let options = &self.options;
        let work = async |status: &dyn Fn(&str)| {
            let remote = self.remote(member)?;
            let probe = remote.probe().await?;
            if !probe.missing.is_empty() {
                return Err(Error::failed(format!("it lacks {}", probe.missing.join(", ")))
                    .hint("install coreutils and systemd there"));
            }
            let architecture = architecture_of(&probe.machine).to_owned();
            let agent = self.agents.get(architecture.as_str()).ok_or_else(|| {
                Error::failed(format!("there is no kubewinch for its architecture, {architecture}"))
                    .hint("name one with --node-binary")
            })?;
            let (was_clean, present) = (probe.agent.is_none(), probe.files.into_iter().collect());
            let prepared = Prepared {
                member: member.clone(),
                architecture,
                present,
                was_clean,
                description: Description::default(),
                releases: vec![],
            };
            self.progress.prepared.borrow_mut().insert(member.name.clone(), prepared);
            if probe.agent.as_ref() != Some(&agent.sha256) {
                remote.send_agent(agent).await?;
            }
            // The name makes sure that this address leads to this Node.
            let arguments = options.arguments.iter().cloned().chain([format!("--node-name={}", member.name)]).collect();
            let call = Call::Describe {
                target: options.target.clone(),
                hops: hops.to_vec(),
                inputs: options.inputs.clone(),
                arguments,
            };
            let mut description: Description = remote.call(&call, status).await?;
            let findings = std::mem::take(&mut description.findings);
            self.progress
                .prepared
                .borrow_mut()
                .entry(member.name.clone())
                .and_modify(|prepared| prepared.description = description);
            Ok(findings)
        };
        self.events.stage(&member.name, Stage::Check, &options.target, work).await
    }

    pub(super) async fn stage_all(&self, members: &[Member], itinerary: &Itinerary) -> Result<()> {
        let mut versions: BTreeMap<&str, Vec<Version>> = BTreeMap::new();
        for (leg, rolled) in &itinerary.legs {
            let Leg::Kubelets { version, .. } = leg else { continue };
            rolled.iter().for_each(|member| versions.entry(&member.name).or_default().push(version.clone()));
        }
        let involved: Vec<_> = members
            .iter()
            .filter(|member| member.control_plane || versions.contains_key(member.name.as_str()))
            .collect();
        let of = |member: &Member| versions.get(member.name.as_str()).map_or(&[][..], Vec::as_slice);
        // A fault of the source is told once, and not for every node.
        for (member, version) in
            involved.iter().flat_map(|member| of(member).iter().map(move |version| (member, version)))
        {
            self.files(member, version).await?;
        }
        let label = format!("stage files and images on {}", count(involved.len(), "node"));
        let findings = self.everywhere(label, involved, async |member| self.stage(member, of(member)).await).await;
        findings.iter().for_each(checks::mention);
        checks::enforce(&findings)
    }

    async fn files(&self, member: &Member, version: &Version) -> Result<Vec<(String, Asset)>> {
        let path_of = |prepared: &Prepared| -> Vec<_> {
            let programs =
                prepared.description.unpackaged.iter().filter(|program| assets::PROGRAMS.contains(&program.as_str()));
            programs
                .map(|program| (program.clone(), assets::release_path(version, &prepared.architecture, program)))
                .collect()
        };
        let wanted = self.progress.prepared.borrow().get(&member.name).map(path_of).unwrap_or_default();
        let (mut fetched, mut files) = (self.progress.assets.lock().await, Vec::new());
        for (program, path) in wanted {
            if !fetched.contains_key(&path) {
                let asset =
                    Task::run(format!("fetch {path}"), async |_| self.source.fetch(&path, &self.options.cache).await)
                        .await?;
                fetched.insert(path.clone(), asset);
            }
            files.push((program, fetched[&path].clone()));
        }
        Ok(files)
    }

    pub(super) async fn stage(&self, member: &Member, versions: &[Version]) -> Result<Vec<Finding>> {
        let work = async |status: &dyn Fn(&str)| {
            let (remote, mut releases) = (self.remote(member)?, Vec::new());
            let known = |prepared: &Prepared| (prepared.present.clone(), prepared.description.control_plane.clone());
            let (present, control_plane) =
                self.progress.prepared.borrow().get(&member.name).map(known).unwrap_or_default();
            for version in versions {
                let files = self.files(member, version).await?;
                for (_, asset) in files.iter().filter(|(_, asset)| !present.contains(&asset.sha256)) {
                    remote.send_file(asset).await?;
                }
                releases.push(Release {
                    version: version.clone(),
                    files: files.into_iter().map(|(program, asset)| (program, asset.sha256)).collect(),
                });
            }
            let images = control_plane.map(|state| state.images).unwrap_or_default();
            let mut findings: Vec<Finding> =
                remote.call(&Call::Stage { images, releases: releases.clone() }, status).await?;
            findings.retain(|found| {
                found.check != checks::IMAGE_PULL || !checks::is_ignored(&found.check, &self.options.ignored_checks)
            });
            self.progress
                .prepared
                .borrow_mut()
                .entry(member.name.clone())
                .and_modify(|prepared| prepared.releases.extend(releases));
            Ok(findings)
        };
        self.events.stage(&member.name, Stage::Files, &self.options.target, work).await
    }

    /// What a failed roll has staged stays, for the next one.
    pub(super) async fn clean_up(&self, should: impl Fn(&Prepared) -> bool) {
        let prepared = self.progress.prepared.take();
        let clean = async |node: &Prepared| {
            if let Err(error) = async { self.remote(&node.member)?.clean().await }.await {
                self.events.warn(&format!("the staged files are still on {}: {error}", node.member.name));
            }
        };
        stream::iter(prepared.values().filter(|node| should(node))).for_each_concurrent(AT_ONCE, clean).await;
    }
}
