//! Finds the pods and the workloads' templates that have a `gitRepo` volume, which newer kubelets do not mount.

use futures::future::join_all;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::NodeSummary;
use super::scan::Scan;
use crate::api::{Api, List};
use crate::model::Version;

/// From this minor the kubelet's gate `GitRepoVolumeDriver` is off by default.
pub const OFF_FROM: u64 = 33;
/// From this minor it cannot be turned on.
pub const LOCKED_FROM: u64 = 36;

const COLLECTIONS: [(&str, &str); 8] = [
    ("Pod", "/api/v1/pods"),
    ("ReplicationController", "/api/v1/replicationcontrollers"),
    ("Deployment", "/apis/apps/v1/deployments"),
    ("StatefulSet", "/apis/apps/v1/statefulsets"),
    ("DaemonSet", "/apis/apps/v1/daemonsets"),
    ("ReplicaSet", "/apis/apps/v1/replicasets"),
    ("Job", "/apis/batch/v1/jobs"),
    ("CronJob", "/apis/batch/v1/cronjobs"),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GitRepoUse {
    /// As in `CronJob ci/nightly`. The pods of one controller count as one use.
    pub place: String,
    /// It is a running pod, so its kubelet has the gate on.
    pub is_running: bool,
}

/// The minor of the oldest kubelet, or else `fallback`.
pub fn oldest_kubelet(nodes: &[NodeSummary], fallback: u64) -> u64 {
    nodes.iter().filter_map(|node| Some(node.kubelet.parse::<Version>().ok()?.minor())).min().unwrap_or(fallback)
}

/// Whether a kubelet can stop mounting these volumes between two minors.
pub fn is_affected(from: u64, to: u64) -> bool {
    [OFF_FROM, LOCKED_FROM].iter().any(|minor| (from + 1..=to).contains(minor))
}

pub async fn read(api: &Api) -> Scan<GitRepoUse> {
    let list =
        async |(kind, collection)| api.list_map(&List::of(collection), |object: Listed| object.use_as(kind)).await;
    Scan::of(join_all(COLLECTIONS.map(list)).await)
}

/// The few fields that are read of a pod or a workload. Whole pods would take many times the memory and the time.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Listed {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    owner_references: Vec<Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: String,
    name: String,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    volumes: Vec<Volume>,
    #[serde(alias = "jobTemplate")]
    template: Option<Box<Listed>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    git_repo: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl Listed {
    fn has_git_repo(&self) -> bool {
        self.spec.volumes.iter().any(|volume| volume.git_repo.is_some())
            || self.spec.template.as_ref().is_some_and(|template| template.has_git_repo())
    }

    /// Whether this is a pod or a Job that will not run again.
    fn has_ended(&self) -> bool {
        let is_final = |one: &Condition| matches!(&*one.r#type, "Complete" | "Failed") && one.status == "True";
        matches!(&*self.status.phase, "Succeeded" | "Failed") || self.status.conditions.iter().any(is_final)
    }

    fn use_as(&self, kind: &str) -> Option<GitRepoUse> {
        if !self.has_git_repo() || self.has_ended() {
            return None;
        }
        let Metadata { namespace, name, owner_references } = &self.metadata;
        let place = match owner_references.iter().find(|owner| owner.controller) {
            // A Deployment's old ReplicaSets keep templates that it no longer uses.
            Some(_) if kind == "ReplicaSet" => return None,
            Some(owner) if kind == "Pod" => format!("the pods of {} {namespace}/{}", owner.kind, owner.name),
            _ => format!("{kind} {namespace}/{name}"),
        };
        Some(GitRepoUse { place, is_running: self.status.phase == "Running" })
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use serde_json::{Value, json};

    use super::*;
    use crate::api::fake::FakeServer;
    use crate::api::transport::refuse;

    fn object(api_version: &str, kind: &str, name: &str, spec: &Value, more: &Value) -> Value {
        let metadata = json!({"namespace": "a", "name": name});
        let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
        json_patch::merge(&mut object, more);
        object
    }

    #[tokio::test(start_paused = true)]
    async fn volumes_are_found_in_pods_and_templates_that_can_still_run() {
        let pod = json!({"volumes": [{"emptyDir": {}}, {"gitRepo": {"repository": "https://example.com/a"}}]});
        let workload = json!({"template": {"metadata": {"creationTimestamp": null}, "spec": pod}});
        let owned_by = |kind: &str| {
            let owners = json!([{"kind": kind, "name": "web", "controller": true}]);
            json!({"metadata": {"ownerReferences": owners}, "status": {"phase": "Running"}})
        };
        let (plain, complete) =
            (json!({}), json!({"status": {"conditions": [{"type": "Complete", "status": "True"}]}}));
        let server = FakeServer::holding([
            object("v1", "Pod", "bare", &pod, &plain),
            object("v1", "Pod", "web-1", &pod, &owned_by("Rollout")),
            object("v1", "Pod", "web-2", &pod, &owned_by("Rollout")),
            object("v1", "Pod", "ended", &pod, &json!({"status": {"phase": "Succeeded"}})),
            object("v1", "Pod", "other", &json!({"volumes": [{"emptyDir": {}}]}), &plain),
            object("apps/v1", "Deployment", "idle", &workload, &plain),
            object("apps/v1", "ReplicaSet", "old", &workload, &owned_by("Deployment")),
            object("batch/v1", "Job", "done", &workload, &complete),
            object("batch/v1", "CronJob", "nightly", &json!({"jobTemplate": {"spec": workload}}), &plain),
        ]);
        server.intercept(|_, request| {
            request.uri().path().ends_with("daemonsets").then(|| Ok(refuse(StatusCode::FORBIDDEN)))
        });
        let Scan { found, unread } = read(&server.api()).await;
        assert_eq!(
            found.iter().map(|one| (&*one.place, one.is_running)).collect::<Vec<_>>(),
            [
                ("CronJob a/nightly", false),
                ("Deployment a/idle", false),
                ("Pod a/bare", false),
                ("the pods of Rollout a/web", true)
            ]
        );
        assert!(matches!(&unread[..], [reason] if reason.contains("daemonsets")), "{unread:?}");
    }
}
