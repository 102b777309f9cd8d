//! What a roll will do, and all that stands in its way, found before the first change.

use std::collections::BTreeMap;

use super::route::{self, Leg, Member};
use super::{Roll, calm, drain};
use crate::checks::{self, Finding, Severity};
use crate::error::{Error, Result};
use crate::kubeadm::release::Release;
use crate::model::json::JsonExt;
use crate::model::{ObjectRef, Version};
use crate::report::some_of;
use crate::yaml;

pub struct Itinerary {
    /// The oldest control plane's version.
    pub running: Version,
    /// The version in ConfigMap kubeadm-config.
    pub stored: Option<Version>,
    pub legs: Vec<(Leg, Vec<Member>)>,
    pub must_await_dns: bool,
    pub has_control_plane_work: bool,
    /// True even with no such work, if a roll was cut off after its last control plane.
    pub has_addon_work: bool,
}

impl Itinerary {
    pub fn has_work(&self) -> bool {
        self.has_addon_work || self.legs.iter().any(|(_, members)| !members.is_empty())
    }
}

impl Roll {
    /// Checks every node, shows the plan, and refuses if there is a blocker.
    pub(super) async fn discovery(&self, members: &[Member]) -> Result<Itinerary> {
        let target = &self.options.target;
        let served = self.api.version().await?;
        if served.minor() > target.minor() {
            return Err(Error::refused(format!("the cluster runs {served}, which is newer than {target}"))
                .hint("a roll only goes forward"));
        }
        if members
            .iter()
            .any(|member| member.kubelet.as_ref().is_some_and(|kubelet| kubelet.numbers() > target.numbers()))
            && served.numbers() > target.numbers()
        {
            return Err(Error::refused(format!("{target} is a downgrade from {served}, and kubelets are newer"))
                .hint("take the kubelets back first"));
        }
        let expected = self.hops(&served, None).await?;
        let is_involved =
            |member: &&Member| member.control_plane || (member.obstacle().is_none() && self.final_leg().rolls(member));
        let mut seen = BTreeMap::new();
        for member in members.iter().filter(is_involved) {
            if let Some(other) =
                self.remote(member).ok().and_then(|remote| seen.insert(remote.destination, &member.name))
            {
                return Err(Error::refused(format!("{other} and {} have the same address", member.name))
                    .hint("give each its own in --node-addresses"));
            }
        }
        let mut findings = self.check_all(members.iter().filter(is_involved).collect(), members.len(), &expected).await;

        let states: Vec<_> = self
            .progress
            .prepared
            .borrow()
            .values()
            .filter_map(|node| node.description.control_plane.clone())
            .collect();
        let running = states.iter().map(|state| &state.version).min().unwrap_or(&served).clone();
        let config = self.api.require(&ObjectRef::config_map("kubeadm-config")).await?;
        let stored = yaml::parse(config.text("/data/ClusterConfiguration"), "")
            .unwrap_or_default()
            .text("/kubernetesVersion")
            .parse()
            .ok();
        // A hop that has begun is finished as it was begun.
        let newest = states
            .iter()
            .flat_map(|state| [&state.version].into_iter().chain(&state.unfinished))
            .max()
            .unwrap_or(&served);
        let is_half_done = *newest != running
            || stored.as_ref() != Some(newest)
            || states.iter().any(|state| state.unfinished.is_some());
        let hops = self.hops(newest, is_half_done.then_some(newest)).await?;
        let has_control_plane_work = is_half_done || running != *target;
        let changes_addons = self.progress.prepared.borrow().values().any(|node| node.description.changes_addons);
        let itinerary = Itinerary {
            legs: route::legs(&running, &hops, members),
            must_await_dns: calm::must_await_dns(&self.api).await?,
            has_control_plane_work,
            has_addon_work: has_control_plane_work || changes_addons,
            running,
            stored,
        };
        findings.extend(self.cluster_findings(members, &itinerary).await?);
        self.show(members, &itinerary, &findings);
        for member in members.iter().filter(|member| self.final_leg().rolls(member)) {
            member.obstacle().into_iter().for_each(|reason| self.skip(&member.name, reason));
        }
        checks::enforce(&findings).map(|()| itinerary)
    }

    pub(super) fn final_leg(&self) -> Leg {
        Leg::Kubelets { version: self.options.target.clone(), next: None }
    }

    /// The releases from `reached` to the target. The target is always among them, so that its add-ons are made sure of.
    async fn hops(&self, reached: &Version, begun: Option<&Version>) -> Result<Vec<Version>> {
        let target = &self.options.target;
        let mut hops: Vec<_> =
            begun.filter(|begun| *begun != target && Release::target(begun).is_ok()).cloned().into_iter().collect();
        for minor in reached.minor() + 1..target.minor() {
            let hop = match self.options.via.iter().find(|via| via.minor() == minor) {
                Some(via) => via.clone(),
                None => self
                    .source
                    .stable(minor)
                    .await
                    .map_err(|error| error.hint(format!("name the release of 1.{minor} with --via")))?,
            };
            hops.push(Release::target(&hop)?.version);
        }
        hops.push(target.clone());
        Ok(hops)
    }

    /// What only the coordinator can know.
    async fn cluster_findings(&self, members: &[Member], itinerary: &Itinerary) -> Result<Vec<Finding>> {
        let (options, mut found) = (&self.options, Vec::new());
        let is_rolled = |member: &&Member| member.selected && member.obstacle().is_none();
        let mut add = |check, severity, names: Vec<String>, message: &str, fix: &str| {
            let severity = if check != "MaxUnavailable" && checks::is_ignored(check, &options.ignored_checks) {
                Severity::Warning
            } else {
                severity
            };
            found.extend((!names.is_empty()).then(|| Finding {
                severity,
                ..Finding::blocker(check, format!("{message}: {}", some_of(names)), fix)
            }));
        };
        let names = |is_in: &dyn Fn(&&Member) -> bool| {
            members.iter().filter(is_in).map(|member| member.name.clone()).collect::<Vec<_>>()
        };
        let stranded = names(&|member| !is_rolled(member) && member.is_too_old_for(&options.target));
        add(
            "KubeletVersionSkew",
            Severity::Blocker,
            stranded,
            "these kubelets would not be rolled, and are too old for the target",
            "make them Ready and selected, or choose a nearer target",
        );
        let ahead =
            names(&|member| member.kubelet.as_ref().is_some_and(|kubelet| kubelet.minor() > options.target.minor()));
        add(
            "KubeletVersionSkew",
            Severity::Blocker,
            ahead,
            "these kubelets are newer than the target",
            "choose a later target",
        );

        let drained: Vec<_> = itinerary.legs.iter().flat_map(|(_, members)| members).collect();
        if options.max_unavailable.room(members) == 0
            && drained.iter().any(|member| !member.control_plane && member.cordon == route::Cordon::None)
        {
            let message = "workers that are not Ready use up --max-unavailable";
            add(
                "MaxUnavailable",
                Severity::Blocker,
                names(&|member| member.uses_budget()),
                message,
                "bring them back, delete their Nodes, or raise --max-unavailable",
            );
        }
        if !options.evicts_unmanaged && !drained.is_empty() {
            let pods = drain::live_pods(&self.api, None).await?;
            let unmanaged = pods
                .iter()
                .filter(|pod| pod.is_unmanaged() && drained.iter().any(|member| member.name == pod.spec.node_name));
            let severity = if options.defers_blocked { Severity::Warning } else { Severity::Blocker };
            add(
                "UnmanagedPods",
                severity,
                unmanaged.map(drain::Pod::name).collect(),
                "no controller would bring these pods back after a drain",
                "move or delete them, or pass --evict-unmanaged-pods",
            );
        }
        if let [only] = members.iter().filter(|member| member.takes_pods).collect::<Vec<_>>()[..]
            && drained.iter().any(|member| member.name == only.name)
        {
            add(
                "DisruptionBudgets",
                Severity::Warning,
                drain::budgets_bound_to(&self.api, &only.name).await?,
                &format!("no node but {} takes ordinary pods, so these budgets would block its drain", only.name),
                "add a worker, or loosen them for the roll",
            );
        }
        Ok(found)
    }
}
