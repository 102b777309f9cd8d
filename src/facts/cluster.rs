//! Reading the cluster through its API.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{AdmissionHook, ApiServer, Budget, Cluster, MirrorPod, NodeSummary, known, usage};
use crate::api::Api;
use crate::error::Result;
use crate::kubeadm::manifest::Manifest;
use crate::model::json::JsonExt;
use crate::model::{Component, ObjectRef, selector};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
/// A workstation often cannot reach single API servers, and must not wait long to find that out.
const DIRECT_TIMEOUT: Duration = Duration::from_millis(1500);

/// Those of the objects that exist, without what changes by itself.
pub async fn objects(api: &Api, wanted: impl IntoIterator<Item = ObjectRef>) -> Result<BTreeMap<String, Value>> {
    let found = try_join_all(wanted.into_iter().map(async |object| api.get(&object).await)).await?;
    let settled = found.into_iter().flatten().map(|mut object| {
        object.drop_key("", "status");
        for key in ["resourceVersion", "uid", "generation", "creationTimestamp"] {
            object.drop_key("/metadata", key);
        }
        (ObjectRef::of(&object).path(), object)
    });
    Ok(settled.collect())
}

/// `horizon` is the newest minor whose removals matter.
pub async fn read(api: &Api, horizon: u64) -> Result<Cluster> {
    let version = api.version().await?;
    let control_plane = async {
        let pods = mirror_pods(api).await;
        let addresses = api_addresses(pods.as_deref().unwrap_or_default());
        let (servers, uses) =
            tokio::join!(api_servers(api, &addresses), usage::read(api, &addresses, version.minor() + 1..=horizon));
        (pods, servers, uses)
    };
    let ((pods, api_servers, (api_uses, api_uses_unread)), nodes, admission, budgets) =
        tokio::join!(control_plane, nodes(api), admission_hooks(api), blocked_budgets(api));
    let nodes = nodes.map(|nodes| nodes.iter().map(ListedNode::summary).collect());
    let (nodes, pods, admission, blocked_budgets) = (known(nodes), known(pods), known(admission), known(budgets));
    Ok(Cluster { version, nodes, pods, api_servers, api_uses, api_uses_unread, admission, blocked_budgets })
}

/// The few fields of a Node that matter here: a whole one can be tens of kilobytes.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ListedNode {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    pub labels: NodeLabels,
    pub annotations: NodeMarks,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeLabels {
    #[serde(rename = "node-role.kubernetes.io/control-plane")]
    pub control_plane: Option<String>,
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub zone: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeMarks {
    #[serde(rename = "kubewinch.io/cordoned")]
    pub cordoned_by_us: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub node_info: NodeInfo,
    pub conditions: Vec<Typed>,
    pub addresses: Vec<Typed>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    pub kubelet_version: String,
    pub operating_system: String,
}

/// A condition or an address.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Typed {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(alias = "status", alias = "address")]
    pub value: String,
}

impl Typed {
    pub fn says_ready(&self) -> bool {
        self.kind == "Ready" && self.value == "True"
    }
}

impl ListedNode {
    pub fn summary(&self) -> NodeSummary {
        NodeSummary {
            name: self.metadata.name.clone(),
            kubelet: self.status.node_info.kubelet_version.clone(),
            ready: self.status.conditions.iter().any(Typed::says_ready),
            control_plane: self.metadata.labels.control_plane.is_some(),
        }
    }
}

async fn nodes(api: &Api) -> Result<Vec<ListedNode>> {
    api.list("/api/v1/nodes", &[]).await
}

async fn mirror_pods(api: &Api) -> Result<Vec<MirrorPod>> {
    let pods: Vec<Value> =
        api.list("/api/v1/namespaces/kube-system/pods", &[("labelSelector", "tier=control-plane")]).await?;
    let convert = |pod: Value| {
        let component = Component::ALL.into_iter().find(|one| pod["metadata"]["labels"]["component"] == one.name())?;
        let kept = json!({"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": {"containers": pod["spec"]["containers"]}});
        Some(MirrorPod { node: pod.text("/spec/nodeName").to_owned(), component, pod: kept })
    };
    Ok(pods.into_iter().filter_map(convert).collect())
}

/// Each API server's node and address.
fn api_addresses(pods: &[MirrorPod]) -> Vec<(String, SocketAddr)> {
    let servers = pods.iter().filter(|pod| pod.component == Component::ApiServer);
    servers
        .filter_map(|pod| Some((pod.node.clone(), Manifest::of(pod.component, pod.pod.clone()).advertised()?)))
        .collect()
}

async fn api_servers(api: &Api, addresses: &[(String, SocketAddr)]) -> Vec<ApiServer> {
    let ask = async |(node, address): &(String, SocketAddr)| {
        let answer = tokio::time::timeout(DIRECT_TIMEOUT, async { api.direct(*address)?.version().await }).await;
        let version = answer.map_or_else(|_| Err(format!("no answer from {address}")), known);
        ApiServer { node: node.clone(), address: *address, version }
    };
    join_all(addresses.iter().map(ask)).await
}

async fn admission_hooks(api: &Api) -> Result<Vec<AdmissionHook>> {
    let list = async |kind: &str| api.list::<Value>(&format!("{ADMISSION}/{kind}"), &[]).await;
    let (validating, mutating, policies) = tokio::join!(
        list("validatingwebhookconfigurations"),
        list("mutatingwebhookconfigurations"),
        denying_policies(api)
    );
    let configurations = [validating?, mutating?].concat();
    let hooks = configurations.iter().flat_map(|owner| owner.items("/webhooks").iter().map(move |hook| (owner, hook)));
    let describe = async |(owner, hook): (&Value, &Value)| {
        let service = &hook["clientConfig"]["service"];
        let is_dead = service.is_object() && has_endpoints(api, service).await == Ok(false);
        AdmissionHook {
            name: format!("webhook {} of {}", hook.text("/name"), owner.text("/metadata/name")),
            scope: ["rules", "namespaceSelector", "objectSelector", "matchConditions"]
                .map(|key| (key, hook[key].clone()))
                .into_iter()
                .collect(),
            dead_service: is_dead.then(|| format!("{}/{}", service.text("/namespace"), service.text("/name"))),
        }
    };
    let mut found = join_all(hooks.filter(|(_, hook)| hook["failurePolicy"] != "Ignore").map(describe)).await;
    found.extend(policies.unwrap_or_default());
    Ok(found)
}

/// Kubernetes 1.29 does not serve these.
async fn denying_policies(api: &Api) -> Result<Vec<AdmissionHook>> {
    let mut found = Vec::new();
    for binding in api.list::<Value>(&format!("{ADMISSION}/validatingadmissionpolicybindings"), &[]).await? {
        let name = binding.text("/spec/policyName");
        if binding.items("/spec/validationActions").contains(&"Deny".into())
            && let Ok(text) = api.text(&format!("{ADMISSION}/validatingadmissionpolicies/{name}")).await
        {
            let mut scope =
                serde_json::from_str::<Value>(&text).unwrap_or_default()["spec"]["matchConstraints"].clone();
            let rules = scope.drop_key("", "resourceRules").unwrap_or_default();
            scope.fill_from(&json!({"rules": rules}));
            scope.fill_from(&binding["spec"]["matchResources"]);
            found.push(AdmissionHook { name: format!("policy {name}"), scope, dead_service: None });
        }
    }
    Ok(found)
}

async fn has_endpoints(api: &Api, service: &Value) -> Result<bool> {
    let (namespace, name) = (service.text("/namespace"), service.text("/name"));
    let (collection, label) = (
        format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"),
        format!("kubernetes.io/service-name={name}"),
    );
    let slices: Vec<Value> = api.list(&collection, &[("labelSelector", &label)]).await?;
    if slices
        .iter()
        .flat_map(|slice| slice.items("/endpoints"))
        .any(|endpoint| endpoint["conditions"]["ready"] != false)
    {
        return Ok(true);
    }
    let service = api.get(&ObjectRef::new("v1", "Service", namespace, name)).await?;
    Ok(service.is_some_and(|service| service["spec"]["type"] == "ExternalName"))
}

pub async fn budgets(api: &Api) -> Result<Vec<Value>> {
    api.list("/apis/policy/v1/poddisruptionbudgets", &[]).await
}

/// The pods that a workload or a budget selects.
pub async fn pods_of<T: DeserializeOwned>(api: &Api, owner: &Value) -> Result<Vec<T>> {
    let collection = format!("/api/v1/namespaces/{}/pods", owner.text("/metadata/namespace"));
    api.list(&collection, &[("labelSelector", &selector::query(&owner["spec"]["selector"]))]).await
}

async fn blocked_budgets(api: &Api) -> Result<Vec<Budget>> {
    const MOST_LOOKUPS: usize = 20;
    let mut budgets = budgets(api).await?;
    budgets.retain(|budget| {
        budget["status"]["disruptionsAllowed"] == 0 && budget["status"]["expectedPods"].as_u64() > Some(0)
    });
    let describe = async |(index, budget): (usize, &Value)| {
        let namespace = budget.text("/metadata/namespace");
        let pods: Vec<Value> =
            if index < MOST_LOOKUPS { pods_of(api, budget).await.unwrap_or_default() } else { Vec::new() };
        let pods =
            pods.iter().map(|pod| (pod.text("/metadata/name").to_owned(), pod.text("/spec/nodeName").to_owned()));
        Budget { name: format!("{namespace}/{}", budget.text("/metadata/name")), pods: pods.collect() }
    };
    Ok(join_all(budgets.iter().enumerate().map(describe)).await)
}
