//! One hop of the control planes, one at a time, and then the add-ons.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Roll;
use super::events::Stage;
use super::itinerary::Itinerary;
use super::protocol::Job;
use super::route::Member;
use crate::error::{Error, Result};
use crate::kubeadm::addons::Addon;
use crate::model::Version;

/// The kubelet's files change together with the kubelet, so that both can be put back together.
const LATER_PHASES: &str = "--skip-phases=kubelet-config,post-upgrade,addon";

impl Roll {
    pub(super) async fn climb(&self, members: &[Member], version: &Version, itinerary: &Itinerary) -> Result<()> {
        let state =
            |member: &Member| self.progress.prepared.borrow().get(&member.name)?.description.control_plane.clone();
        let mut control_planes: Vec<_> = members.iter().filter_map(|member| Some((member, state(member)?))).collect();
        control_planes.sort_by_key(|(_, state)| state.unfinished.is_none());
        for (index, (member, state)) in control_planes.iter().enumerate() {
            let must_store = index == 0 && itinerary.stored.as_ref() != Some(version);
            if state.version == *version && state.unfinished.is_none() && !must_store {
                continue;
            }
            self.may_go_on().await?;
            let arguments = self.command(&["upgrade", "apply", &version.to_string(), "--yes", LATER_PHASES]);
            self.run_command(member, Stage::ControlPlane, version, arguments).await?;
            self.progress.control_planes.borrow_mut().insert(member.name.clone());
            self.health_check(Some(&member.name), version).await?;
            sleep(self.options.pause).await;
        }
        let Some((last, _)) = control_planes.last() else { return Ok(()) };
        self.run_command(
            last,
            Stage::Addons,
            version,
            self.command(&["upgrade", "apply", "phase", "addon", &version.to_string()]),
        )
        .await
    }

    async fn run_command(
        &self,
        member: &Member,
        stage: Stage,
        version: &Version,
        arguments: Vec<String>,
    ) -> Result<()> {
        let work = async |_: &dyn Fn(&str)| {
            self.remote(member)?
                .job(Job::Command { arguments })
                .await?
                .error
                .map_or(Ok(()), |cause| Err(Error::failed(cause)))
        };
        let outcome = self.events.stage(&member.name, stage, version, work).await;
        outcome.map_err(|error| {
            error.within(&member.name).or_hint("mend the cause and run the same command; it goes on from here")
        })
    }

    /// What CoreDNS's rollout still lacks, if anything.
    pub(super) async fn dns_state(&self) -> Result<Option<String>> {
        let Some(dns) = self.api.get(&Addon::CoreDns.workload()).await? else { return Ok(None) };
        let number = |pointer| dns.pointer(pointer).and_then(serde_json::Value::as_u64).unwrap_or(0);
        let (wanted, updated, available) =
            (number("/spec/replicas"), number("/status/updatedReplicas"), number("/status/availableReplicas"));
        let is_done =
            number("/status/observedGeneration") >= number("/metadata/generation") && updated.min(available) >= wanted;
        Ok((!is_done).then(|| format!("{updated} of {wanted} pods are updated and {available} available")))
    }

    /// It rolls out while the kubelets do, so this seldom waits.
    pub(super) async fn await_dns(&self, was_available: bool) -> Result<()> {
        let began = Instant::now();
        while let Some(state) = self.dns_state().await?.filter(|_| was_available) {
            if began.elapsed() > self.options.drain_timeout || crate::engine::signals::stop_requested() {
                return Err(Error::failed(format!("every node is upgraded, but CoreDNS has not rolled out: {state}"))
                    .hint("see its pods; `kubectl -n kube-system rollout undo deployment/coredns` goes back"));
            }
            sleep(Duration::from_millis(300)).await;
        }
        Ok(())
    }
}
