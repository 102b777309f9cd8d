//! Rolling the kubelets: waves, a sliding window within each, and one node's turn.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use futures::stream::{self, FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep};

use super::Roll;
use super::drain::{Drain, Workload};
use super::events::Stage;
use super::marks::Mark;
use super::protocol::{Job, Release};
use super::route::{self, Cordon, Leg, Member, Wave};
use crate::checks;
use crate::error::{Context, Error, Kind, Result};
use crate::facts::cluster::ListedNode;
use crate::model::{ObjectRef, Version};
use crate::report::{ProgressCount, some_of};

const COMEBACK: Duration = Duration::from_secs(120);
const MARKS_AT_ONCE: usize = 8;
/// Nodes that join with an old kubelet get a further round, but not for ever.
const MOST_ROUNDS: usize = 5;

/// The cluster's nodes, listed again as often as that stays cheap.
struct Census {
    members: Vec<Member>,
    stale_at: Instant,
}

impl Roll {
    pub(super) async fn roll_kubelets(&self, leg: &Leg, version: &Version) -> Result<()> {
        let outcome = self.rounds(leg, version).await;
        let members = if outcome.is_ok() { self.members().await? } else { self.members().await.unwrap_or_default() };
        let cleared = self.mark_all(members.iter().filter(|member| member.has_our_taint), Mark::Untainted).await;
        outcome.and(cleared)
    }

    async fn rounds(&self, leg: &Leg, version: &Version) -> Result<()> {
        let (mut visited, mut deferred) = (BTreeSet::new(), BTreeMap::new());
        for _ in 0..MOST_ROUNDS {
            let mut census = self.census().await?;
            let mut due: Vec<_> = census
                .members
                .iter()
                .filter(|member| leg.rolls(member) && !visited.contains(&member.name))
                .cloned()
                .collect();
            due.retain(|member| member.obstacle().inspect(|reason| self.skip(&member.name, reason)).is_none());
            // Deferred nodes get their second try after all others.
            let is_retry = due.is_empty();
            if is_retry {
                due.extend(census.members.iter().filter(|member| deferred.remove(&member.name).is_some()).cloned());
                deferred.clear();
            }
            visited.extend(due.iter().map(|member| member.name.clone()));
            self.mark_all(due.iter(), Mark::Outdated).await?;
            let gauge = ProgressCount::start(&format!("kubelets at {version}"), due.len());
            for wave in route::waves(due) {
                gauge.label(&wave.title);
                deferred.extend(self.wave(wave, version, &mut census, &gauge).await?);
            }
            if is_retry {
                break;
            }
        }
        if deferred.is_empty() {
            return Ok(());
        }
        let reasons: String = deferred.iter().take(8).map(|(node, reason)| format!("\n  {node}: {reason}")).collect();
        Err(Error::failed(format!(
            "all other kubelets are done, but not those on {}{reasons}",
            some_of(deferred.keys())
        ))
        .hint("unblock their drains and run the same command"))
    }

    async fn census(&self) -> Result<Census> {
        let began = Instant::now();
        Ok(Census { members: self.members().await?, stale_at: Instant::now() + began.elapsed() * 20 })
    }

    async fn mark_all<'a>(&self, members: impl Iterator<Item = &'a Member>, mark: Mark) -> Result<()> {
        let outcomes =
            stream::iter(members).map(|member| mark.set(&self.api, &member.name)).buffer_unordered(MARKS_AT_ONCE);
        outcomes.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// After a failure no node is begun, and those in flight are finished. It gives the deferred nodes.
    async fn wave(
        &self,
        wave: Wave,
        version: &Version,
        census: &mut Census,
        gauge: &ProgressCount,
    ) -> Result<BTreeMap<String, String>> {
        let (mut queue, mut flying, mut names) =
            (VecDeque::from(wave.members), FuturesUnordered::new(), BTreeMap::new());
        let (mut deferred, mut failure, mut waiting_since) = (BTreeMap::new(), None, Instant::now());
        let turn = async |member: Member| (self.turn(&member, version).await, member.name);
        while !flying.is_empty() || (failure.is_none() && !queue.is_empty()) {
            if Instant::now() >= census.stale_at {
                // Nodes in flight are driven only between looks, so a look must not wait for an API that is away.
                match tokio::time::timeout(Duration::from_secs(20), self.census()).await {
                    Ok(Ok(fresh)) => *census = fresh,
                    _ => census.stale_at = Instant::now() + Duration::from_secs(5),
                }
            }
            let room = self.options.max_unavailable.room(&census.members);
            while let Some(next) = queue.front().filter(|_| failure.is_none() && (flying.is_empty() || !wave.is_serial))
            {
                let counts = !next.control_plane && next.cordon == Cordon::None;
                if names.len() >= route::WIDEST || (counts && names.values().filter(|counts| **counts).count() >= room)
                {
                    break;
                }
                names.insert(next.name.clone(), counts);
                flying.extend(queue.pop_front().map(turn));
            }
            let Some((outcome, name)) = flying.next().await else {
                failure = self.await_room(census, waiting_since).await.err();
                continue;
            };
            names.remove(&name);
            waiting_since = Instant::now();
            let error = match outcome {
                Ok(Turn::Done) => {
                    gauge.advance();
                    continue;
                }
                Ok(Turn::Blocked(error)) if self.options.defers_blocked => {
                    self.events.warn(&format!("deferring {name}: {error}"));
                    deferred.insert(name, error.cause);
                    continue;
                }
                Ok(Turn::Blocked(error)) => {
                    let fix = error.hint.clone().unwrap_or_default();
                    error.hint(format!(
                        "{fix}, and run the same command; the node keeps its kubelet and our cordon is lifted. \
                         See also --drain-timeout and --on-blocked-drain=defer"
                    ))
                }
                Err(error) if failure.is_some() && error == super::interrupted() => continue,
                Err(error) => error,
            };
            let error = error.within(name).of_kind(Kind::Failed);
            match failure {
                None => failure = Some(error),
                // The first failure ends the run, but this node may have been left in another state.
                Some(_) => self.events.warn(&format!("{error}\n  {}", error.hint.as_deref().unwrap_or_default())),
            }
        }
        failure.map_or(Ok(deferred), Err)
    }

    async fn await_room(&self, census: &Census, since: Instant) -> Result<()> {
        if since.elapsed() > self.options.drain_timeout {
            let down = some_of(census.members.iter().filter(|member| member.uses_budget()).map(|member| &member.name));
            return Err(Error::failed(format!("workers that are not Ready use up --max-unavailable: {down}"))
                .hint("bring them back, or raise --max-unavailable, and run the same command"));
        }
        sleep(Duration::from_secs(1)).await;
        self.may_go_on().await
    }

    async fn look_at(&self, name: &str) -> Result<Option<Member>> {
        let found = self.api.get(&ObjectRef::node(name)).await?;
        found.map(|node| serde_json::from_value::<ListedNode>(node).map(Member::from).context(name)).transpose()
    }

    async fn turn(&self, planned: &Member, version: &Version) -> Result<Turn> {
        self.may_go_on().await?;
        let name = &planned.name;
        let member = match self.look_at(name).await? {
            Some(member) if member.obstacle().is_none() => member,
            other => {
                self.skip(name, other.and_then(|member| member.obstacle()).unwrap_or("it has left the cluster"));
                return Ok(Turn::Done);
            }
        };
        let release = self.release_for(&member, version).await?;
        let workloads = match self.drain(&member, version).await {
            Ok(workloads) => workloads,
            Err(error) => {
                // A node that an earlier run left half done stays cordoned.
                if member.ready {
                    Mark::Cleared.set(&self.api, name).await?;
                }
                return if error.kind == Kind::Refused { Ok(Turn::Blocked(error)) } else { Err(error) };
            }
        };
        self.events
            .stage(name, Stage::Kubelet, version, async |status| self.replace_kubelet(&member, release, status).await)
            .await?;
        Mark::Cleared.set(&self.api, name).await?;
        self.progress.kubelets.borrow_mut().insert(name.clone());
        if member.control_plane {
            self.progress.has_seen_leaders.set(false);
        }
        if !workloads.is_empty() {
            self.events
                .stage(name, Stage::Settle, version, async |status| self.drainer(status).settle(&workloads).await)
                .await?;
        }
        self.health_check(Some(name), version).await?;
        self.rest().await;
        Ok(Turn::Done)
    }

    /// A node that has joined or come back since the start is checked and staged now.
    async fn release_for(&self, member: &Member, version: &Version) -> Result<Release> {
        let staged = || {
            self.progress
                .prepared
                .borrow()
                .get(&member.name)?
                .releases
                .iter()
                .find(|release| release.version == *version)
                .cloned()
        };
        if staged().is_none() {
            checks::enforce(&self.check(member, &[]).await?)?;
            checks::enforce(&self.stage(member, std::slice::from_ref(version)).await?)?;
        }
        staged().ok_or_else(|| Error::failed("its files were not staged"))
    }

    fn drainer<'a>(&'a self, status: &'a dyn Fn(&str)) -> Drain<'a> {
        Drain {
            api: &self.api,
            timeout: self.options.drain_timeout,
            evicts_unmanaged: self.options.evicts_unmanaged,
            status,
        }
    }

    pub(super) fn skips_drain(&self, member: &Member, version: &Version) -> bool {
        let is_patch = member.kubelet.as_ref().is_some_and(|kubelet| kubelet.minor() == version.minor());
        is_patch && self.options.skips_patch_drains
    }

    async fn drain(&self, member: &Member, version: &Version) -> Result<Vec<Workload>> {
        Mark::Cordoned.set(&self.api, &member.name).await?;
        // Pods on a node whose kubelet is down can never finish ending, and ours was drained before that.
        if self.skips_drain(member, version) || !member.ready {
            return Ok(Vec::new());
        }
        let empty =
            async |status: &dyn Fn(&str)| self.drainer(status).empty(&member.name, self.await_leaders(status)).await;
        self.events.stage(&member.name, Stage::Drain, version, empty).await
    }

    async fn replace_kubelet(&self, member: &Member, release: Release, status: &dyn Fn(&str)) -> Result<()> {
        let (remote, version) = (self.remote(member)?, release.version.clone());
        let skipped = if member.control_plane {
            "--skip-phases=preflight,control-plane,kubeconfig,addon"
        } else {
            "--skip-phases="
        };
        let mut outcome = remote
            .job(Job::Kubelet { arguments: self.command(&["upgrade", "node", skipped]), release }, status)
            .await?;
        if outcome.error.is_none() {
            status("waiting for the Node to be Ready");
            let Some(state) = self.await_node(&member.name, &version).await? else { return Ok(()) };
            outcome = remote.job(Job::RestoreKubelet, status).await?;
            outcome.error =
                Some(format!("after {} s {state}\n{}", COMEBACK.as_secs(), outcome.error.unwrap_or_default()));
        }
        if outcome.intact {
            Mark::Cleared.set(&self.api, &member.name).await?;
        }
        let state = if outcome.intact { "the node runs its old kubelet" } else { "the node stays cordoned" };
        Err(Error::failed(outcome.error.unwrap_or_default())
            .hint(format!("{state}; fix the cause and run the same command")))
    }

    /// What was last seen, if the Node has not come back in time.
    async fn await_node(&self, name: &str, version: &Version) -> Result<Option<String>> {
        let began = Instant::now();
        while let Some(now) = self
            .look_at(name)
            .await?
            .filter(|now| !now.ready || now.kubelet.as_ref().map(Version::numbers) != Some(version.numbers()))
        {
            if began.elapsed() > COMEBACK {
                let kubelet = now.kubelet.map(String::from).unwrap_or_default();
                return Ok(Some(format!(
                    "the Node reports kubelet {kubelet} and is {}Ready",
                    if now.ready { "" } else { "not " }
                )));
            }
            sleep((began.elapsed() / 10).max(Duration::from_millis(200))).await;
        }
        Ok(None)
    }
}

enum Turn {
    Done,
    /// The drain was refused, and the node is as it was.
    Blocked(Error),
}
