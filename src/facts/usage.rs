//! Finds uses of API versions that a later release stops serving, in metrics, managed fields and Helm releases.
//!
//! Listing objects through the old version would show nothing useful, because the server converts every object.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::Api;
use crate::error::{Error, Result};
use crate::kubeadm::removals::{self, RemovedApi};
use crate::model::json::JsonExt;
use crate::yaml;

const MAX_RELEASE_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiUse {
    /// As in `flowcontrol.apiserver.k8s.io/v1beta3 FlowSchema`.
    pub api: String,
    pub removed_in: u64,
    pub trace: Trace,
    /// The API server, object or Helm release in which the use was found.
    pub place: String,
}

/// How a use was found: a call in an API server's metrics, a Helm release's manifest, or a write to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trace {
    Call,
    Helm,
    Write,
}

/// Returns the uses of APIs that these minors remove, and an error message for each source that could not be read.
pub async fn read(
    api: &Api,
    servers: &[(String, SocketAddr)],
    minors: RangeInclusive<u64>,
) -> (Vec<ApiUse>, Vec<String>) {
    if minors.is_empty() {
        return Default::default();
    }
    let removed: Vec<_> = removals::apis().filter(|removed| minors.contains(&removed.minor)).collect();
    let (calls, writes, releases) =
        tokio::join!(calls(api, servers), join_all(removed.iter().map(|one| writes(api, one))), helm(api, &removed));
    let (mut uses, mut unread) = (BTreeSet::new(), Vec::new());
    for source in calls.into_iter().chain(writes).chain([releases]) {
        match source {
            Ok(found) => uses.extend(found),
            Err(error) => unread.push(error.cause),
        }
    }
    (uses.into_iter().collect(), unread)
}

/// Reads calls to deprecated APIs from the metrics of every API server. Each server counts only the requests that it
/// has handled since it started.
async fn calls(api: &Api, servers: &[(String, SocketAddr)]) -> Vec<Result<Vec<ApiUse>>> {
    let read = async |api: &Api, place: &str| Ok(callers(&api.text("/metrics").await?, place));
    let direct = async |(node, address): &(String, SocketAddr)| {
        read(&api.direct(*address)?, node).await.map_err(|error: Error| error.within(format!("the metrics of {node}")))
    };
    let mut found = join_all(servers.iter().map(direct)).await;
    if found.iter().all(Result::is_err) {
        found.truncate(if servers.len() > 1 { servers.len() } else { 0 });
        found.push(read(api, api.server()).await);
    }
    found
}

fn callers(metrics: &str, place: &str) -> Vec<ApiUse> {
    let parse = |line: &str| {
        let labels = line.strip_prefix("apiserver_requested_deprecated_apis{")?.split_once('}')?.0;
        let label: HashMap<_, _> =
            labels.split(',').filter_map(|pair| pair.split_once('=')).map(|(k, v)| (k, v.trim_matches('"'))).collect();
        let removed_in = label.get("removed_release")?.strip_prefix("1.")?.parse().ok()?;
        let api = format!("{}/{} {}", label.get("group")?, label.get("version")?, label.get("resource")?);
        Some(ApiUse { api, removed_in, trace: Trace::Call, place: place.to_owned() })
    };
    metrics.lines().filter_map(parse).collect()
}

/// Finds objects that were written through the removed version, by their managed fields or last-applied annotation.
async fn writes(api: &Api, removed: &RemovedApi) -> Result<Vec<ApiUse>> {
    let mut found = Vec::new();
    let group = removed.api_version.split('/').next().unwrap_or_default();
    // List through the successor version. Listing through the removed one would itself be counted as a call.
    let Some(successor) = &removed.successor else { return Ok(found) };
    for (kind, resource) in &removed.kinds {
        let objects: Vec<Value> = match api.list_metadata(&format!("/apis/{group}/{successor}/{resource}")).await {
            Err(error) if error.cause.contains("404") || error.cause.contains("405") => continue,
            listed => listed?,
        };
        for object in objects {
            let applied =
                object["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"].text("");
            let applied: Value = serde_json::from_str(applied).unwrap_or_default();
            let managers = object
                .items("/metadata/managedFields")
                .iter()
                .filter(|entry| entry["apiVersion"] == removed.api_version);
            // Kubernetes' own controllers are ignored, because they are upgraded with the cluster.
            let is_own =
                |manager: &&str| ["api-priority-and-fairness", "kube-"].iter().any(|own| manager.starts_with(own));
            let writer = managers.map(|entry| entry.text("/manager")).find(|manager| !is_own(manager));
            if let Some(writer) = writer.or((applied["apiVersion"] == removed.api_version).then_some("kubectl apply")) {
                let place = format!("{} (by {writer})", object.text("/metadata/name"));
                found.push(ApiUse {
                    api: format!("{} {kind}", removed.api_version),
                    removed_in: removed.minor,
                    trace: Trace::Write,
                    place,
                });
            }
        }
    }
    Ok(found)
}

async fn helm(api: &Api, removed: &[&RemovedApi]) -> Result<Vec<ApiUse>> {
    if removed.is_empty() {
        return Ok(Vec::new());
    }
    let secrets: Vec<Value> = api.list("/api/v1/secrets", &[("labelSelector", "owner=helm,status=deployed")]).await?;
    Ok(secrets.iter().flat_map(|secret| release_uses(secret, removed)).collect())
}

fn release_uses(secret: &Value, removed: &[&RemovedApi]) -> Vec<ApiUse> {
    let place = format!("{}/{}", secret.text("/metadata/namespace"), secret.text("/metadata/labels/name"));
    let manifest = release_manifest(secret.text("/data/release")).unwrap_or_default();
    let candidates = manifest.split("\n---").filter(|text| removed.iter().any(|one| text.contains(&one.api_version)));
    let describe = |object: Value| {
        let kind = object.text("/kind");
        let gone =
            removed.iter().find(|one| object["apiVersion"] == one.api_version && one.kinds.contains_key(kind))?;
        Some(ApiUse {
            api: format!("{} {kind}", gone.api_version),
            removed_in: gone.minor,
            trace: Trace::Helm,
            place: place.clone(),
        })
    };
    candidates.filter_map(|text| yaml::parse(text, "").ok()).filter_map(describe).collect()
}

/// Decodes the manifest in a Helm release Secret. Helm gzips and base64-encodes the release, and the Secret adds a
/// second layer of base64.
fn release_manifest(stored: &str) -> Option<String> {
    let mut bytes = BASE64.decode(BASE64.decode(stored).ok()?).ok()?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let packed = std::mem::take(&mut bytes);
        flate2::read::GzDecoder::new(packed.as_slice()).take(MAX_RELEASE_BYTES).read_to_end(&mut bytes).ok()?;
    }
    Some(serde_json::from_slice::<Value>(&bytes).ok()?["manifest"].as_str()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_that_is_only_deprecated_is_no_finding() {
        let metrics = r#"apiserver_requested_deprecated_apis{group="",removed_release="",resource="endpoints",subresource="",version="v1"} 1
apiserver_requested_deprecated_apis{group="flowcontrol.apiserver.k8s.io",removed_release="1.32",resource="flowschemas",subresource="",version="v1beta3"} 1"#;
        let found: Vec<_> = callers(metrics, "cp1").into_iter().map(|one| (one.api, one.removed_in)).collect();
        assert_eq!(found, [("flowcontrol.apiserver.k8s.io/v1beta3 flowschemas".to_owned(), 32)]);
    }
}
