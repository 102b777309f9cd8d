//! Evicting a node's pods within their disruption budgets, and waiting for their successors.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::api::Api;
use crate::engine::signals;
use crate::error::{Error, Result};
use crate::facts::cluster::{self, Typed};
use crate::model::ObjectRef;
use crate::model::json::JsonExt;
use crate::report::some_of;

const POLL: Duration = Duration::from_millis(300);
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    metadata: Metadata,
    pub spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    uid: String,
    deletion_timestamp: Option<String>,
    owner_references: Vec<Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Owner {
    api_version: String,
    kind: String,
    name: String,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Typed>,
}

impl Pod {
    pub fn name(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    /// Nothing would create it again. A mirror pod is owned by its Node.
    pub fn is_unmanaged(&self) -> bool {
        !self.metadata.owner_references.iter().any(|owner| owner.controller)
            && self.metadata.deletion_timestamp.is_none()
    }

    fn stays(&self) -> bool {
        self.metadata.owner_references.iter().any(|owner| matches!(owner.kind.as_str(), "DaemonSet" | "Node"))
    }

    fn serves(&self) -> bool {
        self.metadata.deletion_timestamp.is_none() && self.status.conditions.iter().any(Typed::says_ready)
    }
}

/// The pods that have not ended, on one node or on all.
pub async fn live_pods(api: &Api, node: Option<&str>) -> Result<Vec<Pod>> {
    let place = node.map(|node| format!(",spec.nodeName={node}")).unwrap_or_default();
    let mut pods: Vec<Pod> = api
        .list("/api/v1/pods", &[("fieldSelector", &format!("status.phase!=Succeeded,status.phase!=Failed{place}"))])
        .await?;
    pods.retain(|pod| !pod.stays());
    Ok(pods)
}

/// The budgets that need a ready pod, and whose pods all run on this node and tolerate no control plane.
pub async fn budgets_bound_to(api: &Api, node: &str) -> Result<Vec<String>> {
    let is_bound = |pod: &Value| {
        let opens_control_planes = |toleration: &Value| ["", CONTROL_PLANE].contains(&toleration.text("/key"));
        pod["spec"]["nodeName"] == node && !pod.items("/spec/tolerations").iter().any(opens_control_planes)
    };
    let mut names = Vec::new();
    for budget in cluster::budgets(api).await? {
        if budget["status"]["desiredHealthy"].as_u64() > Some(0)
            && let pods = cluster::pods_of::<Value>(api, &budget).await?
            && !pods.is_empty()
            && pods.iter().all(is_bound)
        {
            names.push(format!("{}/{}", budget.text("/metadata/namespace"), budget.text("/metadata/name")));
        }
    }
    Ok(names)
}

/// A workload, and how many of its pods were ready before the drain.
pub struct Workload {
    object: ObjectRef,
    ready: usize,
}

impl Workload {
    pub async fn observe(api: &Api, object: ObjectRef) -> Result<Self> {
        Ok(Self { ready: readiness(api, &object).await?.0, object })
    }
}

pub struct Drain<'a> {
    pub api: &'a Api,
    pub timeout: Duration,
    pub evicts_unmanaged: bool,
    pub status: &'a dyn Fn(&str),
}

impl Drain<'_> {
    /// A drain that is blocked ends in a refusal. `calm` is awaited before the first eviction, if there is one.
    pub async fn empty(&self, node: &str, calm: impl Future<Output = Result<()>>) -> Result<Vec<Workload>> {
        let mut pods = live_pods(self.api, Some(node)).await?;
        let unmanaged: Vec<_> =
            pods.iter().filter(|pod| pod.is_unmanaged() && !self.evicts_unmanaged).map(Pod::name).collect();
        if !unmanaged.is_empty() {
            return Err(Error::refused(format!("no controller would bring these pods back: {}", some_of(unmanaged)))
                .hint("move or delete them, or pass --evict-unmanaged-pods"));
        }
        if !pods.is_empty() {
            calm.await?;
        }
        let (began, workloads) = (Instant::now(), self.workloads(&pods).await?);
        while !pods.is_empty() {
            let evict = async |pod: &Pod| match pod.metadata.deletion_timestamp {
                Some(_) => format!("still ending: pod {}", pod.name()),
                None => match self.api.evict(&pod.metadata.namespace, &pod.metadata.name, &pod.metadata.uid).await {
                    Ok(()) => format!("still ending: pod {}", pod.name()),
                    Err(refusal) => format!("{refusal}, so pod {} stays", pod.name()),
                },
            };
            let waiting_for = some_of(join_all(pods.iter().map(evict)).await);
            if !self.pause(began, &waiting_for).await? {
                let cause = format!("the drain was blocked for {} s: {waiting_for}", self.timeout.as_secs());
                return Err(match self.unplaced(&workloads).await {
                    Some(unplaced) => {
                        Error::refused(cause + &unplaced).hint("make room on another node, or loosen the budget")
                    }
                    None => Error::refused(cause).hint("add a replica, or loosen the budget"),
                });
            }
            // A pod that tolerates the cordon is replaced on this node, and its replacement must be left alone.
            let listed = live_pods(self.api, Some(node)).await?;
            let was_here = |pod: &Pod| pods.iter().any(|old| old.metadata.uid == pod.metadata.uid);
            pods = listed.into_iter().filter(was_here).collect();
        }
        Ok(workloads)
    }

    async fn workloads(&self, pods: &[Pod]) -> Result<Vec<Workload>> {
        let mut objects = Vec::new();
        for pod in pods {
            let owners = pod.metadata.owner_references.iter();
            for owner in owners.filter(|owner| owner.api_version == "apps/v1") {
                let mut object = ObjectRef::new(&owner.api_version, &owner.kind, &pod.metadata.namespace, &owner.name);
                // During a rollout the successor belongs to another ReplicaSet.
                let found = self.api.get(&object).await?.unwrap_or_default();
                let parent = &found["metadata"]["ownerReferences"][0];
                if let Some(name) = parent["name"].as_str().filter(|_| parent["kind"] == "Deployment") {
                    object = ObjectRef::new("apps/v1", "Deployment", &object.namespace, name);
                }
                if !objects.contains(&object) {
                    objects.push(object);
                }
            }
        }
        try_join_all(objects.into_iter().map(|object| Workload::observe(self.api, object))).await
    }

    pub async fn settle(&self, workloads: &[Workload]) -> Result<()> {
        let began = Instant::now();
        for Workload { object, ready: before } in workloads {
            while let (ready, wanted) = readiness(self.api, object).await?
                && ready < wanted.min(*before)
            {
                let state = format!("{object} has {ready} of its {before} ready pods");
                if !self.pause(began, &state).await? {
                    let unplaced = self.unplaced(workloads).await.unwrap_or_default();
                    return Err(Error::failed(format!("after {} s {state}{unplaced}", self.timeout.as_secs()))
                        .hint("see why its pods are not ready, then run the same command"));
                }
            }
        }
        Ok(())
    }

    /// A line with the scheduler's reason, if a successor has found no node.
    async fn unplaced(&self, workloads: &[Workload]) -> Option<String> {
        for Workload { object, .. } in workloads {
            let Some(workload) = self.api.get(object).await.ok()? else { continue };
            for pod in cluster::pods_of::<Value>(self.api, &workload).await.ok()? {
                let conditions = pod.items("/status/conditions");
                if let Some(found) = conditions.iter().find(|condition| condition["reason"] == "Unschedulable") {
                    let reason = found.text("/message").split(" preemption:").next().unwrap_or_default();
                    return Some(format!(
                        "\n  {}/{} has no node: {reason}",
                        object.namespace,
                        pod.text("/metadata/name")
                    ));
                }
            }
        }
        None
    }

    /// Says whether there is still time. A long wait is polled less often.
    async fn pause(&self, began: Instant, state: &str) -> Result<bool> {
        if began.elapsed() > self.timeout {
            return Ok(false);
        }
        if signals::stop_requested() {
            return Err(super::interrupted());
        }
        (self.status)(state);
        sleep((began.elapsed() / 20).clamp(POLL, POLL * 10)).await;
        Ok(true)
    }
}

/// Pods that serve, and pods that are wanted. They are counted, since a status lags while its controller restarts.
async fn readiness(api: &Api, object: &ObjectRef) -> Result<(usize, usize)> {
    let Some(workload): Option<Value> = api.get(object).await? else { return Ok((0, 0)) };
    let pods: Vec<Pod> = cluster::pods_of(api, &workload).await?;
    Ok((pods.iter().filter(|pod| pod.serves()).count(), workload["spec"]["replicas"].as_u64().unwrap_or(1) as usize))
}
