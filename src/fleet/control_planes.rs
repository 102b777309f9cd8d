//! One hop of the control planes, one at a time, and then the add-ons.

use super::events::Stage;
use super::itinerary::Itinerary;
use super::protocol::{Job, Outcome};
use super::route::Member;
use super::{Roll, WHOLE_CLUSTER, calm};
use crate::error::{Error, Result};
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
            self.progress.has_seen_leaders.set(false);
            self.progress.control_planes.borrow_mut().insert(member.name.clone());
            self.health_check(Some(&member.name), version).await?;
            self.rest().await;
        }
        let Some((last, _)) = control_planes.last().filter(|_| itinerary.has_addon_work) else { return Ok(()) };
        self.run_command(
            last,
            Stage::Addons,
            version,
            self.command(&["upgrade", "apply", "phase", "addon", &version.to_string()]),
        )
        .await?;
        self.progress.has_changed_addons.set(true);
        Ok(())
    }

    async fn run_command(
        &self,
        member: &Member,
        stage: Stage,
        version: &Version,
        arguments: Vec<String>,
    ) -> Result<()> {
        let work = async |status: &dyn Fn(&str)| {
            let Outcome { error, hint, .. } = self.remote(member)?.job(Job::Command { arguments }, status).await?;
            let hint = hint.map(|hint| format!("on {}: {hint}", member.name));
            error.map_or(Ok(()), |cause| Err(Error { hint, ..Error::failed(cause) }))
        };
        let outcome = self.events.stage(&member.name, stage, version, work).await;
        outcome.map_err(|error| {
            error.within(&member.name).or_hint("fix the cause and run the same command; it goes on from here")
        })
    }

    pub(super) async fn await_addons(&self, version: &Version, itinerary: &Itinerary) -> Result<()> {
        let work = async |status: &dyn Fn(&str)| {
            self.await_leaders(status).await?;
            if itinerary.must_await_dns {
                calm::await_dns(&self.api, self.options.drain_timeout, status).await?;
            }
            calm::await_proxy(&self.api, status).await
        };
        self.events.stage(WHOLE_CLUSTER, Stage::Rollout, version, work).await
    }

    /// It waits only if a control plane has been restarted since the leaders were last seen at work.
    pub(super) async fn await_leaders(&self, status: &dyn Fn(&str)) -> Result<()> {
        if !self.progress.has_seen_leaders.get() {
            calm::await_leaders(&self.api, status).await?;
            self.progress.has_seen_leaders.set(true);
        }
        Ok(())
    }
}
