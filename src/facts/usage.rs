//! Finds uses of API versions that a later release stops serving, in metrics, managed fields and Helm releases.
//!
//! Listing objects through the old version would show nothing useful, because the server converts every object.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::sleep;

use super::ApiServer;
use super::helm::{self, ChartConstraint, Release};
use super::scan::Scan;
use crate::api::{Api, List};
use crate::error::{Error, Result};
use crate::kubeadm::removals::{self, RemovedApi};
use crate::model::json::JsonExt;
use crate::yaml;

const UNREADY_METRICS_TIMEOUT: Duration = Duration::from_secs(3);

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

/// Returns the uses of APIs that these minors remove. With `reads_charts` it also returns the charts' `kubeVersion`
/// constraints, so that the Helm releases are read only once.
pub async fn read(
    api: &Api,
    servers: &[ApiServer],
    minors: RangeInclusive<u64>,
    reads_charts: bool,
) -> (Scan<ApiUse>, Option<Scan<ChartConstraint>>) {
    let removed: Vec<_> = removals::apis().filter(|removed| minors.contains(&removed.minor)).collect();
    let examine = |release: &Release| (release_uses(release, &removed), Vec::from_iter(release.constraint()));
    let (calls, writes, releases) = tokio::join!(
        async { if minors.is_empty() { Vec::new() } else { calls(api, servers).await } },
        join_all(removed.iter().map(|one| writes(api, one))),
        async { if reads_charts || !removed.is_empty() { helm::releases(api, examine).await } else { Vec::new() } },
    );
    let charts = reads_charts.then(|| Scan::of(releases.iter().map(|release| Ok(release.clone()?.1))));
    let in_releases = releases.into_iter().filter(|_| !removed.is_empty()).map(|release| release?.0);
    (Scan::of(calls.into_iter().chain(writes).chain(in_releases)), charts)
}

/// Reads calls to deprecated APIs from the metrics of every API server. Each server counts only the requests that it
/// has handled since it started.
async fn calls(api: &Api, servers: &[ApiServer]) -> Vec<Result<Vec<ApiUse>>> {
    let read = async |api: &Api, place: &str| Ok(callers(&metrics(api).await?, place));
    let direct = async |ApiServer { node, address, version }: &ApiServer| {
        let found = match version {
            Ok(_) => read(&api.direct(*address)?, node).await,
            Err(reason) => Err(Error::failed(reason)),
        };
        found.map_err(|error| error.within(format!("the metrics of {node}")))
    };
    let mut found = join_all(servers.iter().map(direct)).await;
    if found.iter().all(Result::is_err) {
        found.truncate(if servers.len() > 1 { servers.len() } else { 0 });
        found.push(read(api, api.server()).await);
    }
    found
}

/// Reads a server's metrics, which may be slow. A server that is not ready gets only [`UNREADY_METRICS_TIMEOUT`]: without
/// its etcd member, it spends 20 s dialling that member for a metric before it answers.
async fn metrics(api: &Api) -> Result<String> {
    let unready = async {
        sleep(UNREADY_METRICS_TIMEOUT).await;
        match api.with_retry_timeout(Duration::ZERO).text("/readyz").await {
            Err(error) if error.http_status.is_some_and(|status| status >= 500) => error.within("it is not ready"),
            _ => std::future::pending().await,
        }
    };
    tokio::select! {
        text = api.text("/metrics") => text,
        error = unready => Err(error),
    }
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
        let describe = |object: Value| {
            let place = format!("{} (by {})", object.text("/metadata/name"), writer(&object, &removed.api_version)?);
            Some(use_of(removed, kind, Trace::Write, place))
        };
        let collection = format!("/apis/{group}/{successor}/{resource}");
        match api.list_map(&List { metadata_only: true, ..List::of(&collection) }, describe).await {
            Err(error) if matches!(error.http_status, Some(404 | 405)) => {}
            listed => found.extend(listed?),
        }
    }
    Ok(found)
}

fn use_of(removed: &RemovedApi, kind: &str, trace: Trace, place: String) -> ApiUse {
    ApiUse { api: format!("{} {kind}", removed.api_version), removed_in: removed.minor, trace, place }
}

/// Returns who wrote an object through this API version, if anyone did.
fn writer<'a>(object: &'a Value, api_version: &str) -> Option<&'a str> {
    let applied = object["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"].text("");
    let applied: Value = serde_json::from_str(applied).unwrap_or_default();
    let managers = object.items("/metadata/managedFields").iter().filter(|entry| entry["apiVersion"] == api_version);
    // Kubernetes' own controllers are ignored, because they are upgraded with the cluster.
    let is_own = |manager: &&str| ["api-priority-and-fairness", "kube-"].iter().any(|own| manager.starts_with(own));
    let writer = managers.map(|entry| entry.text("/manager")).find(|manager| !is_own(manager));
    writer.or((applied["apiVersion"] == api_version).then_some("kubectl apply"))
}

fn release_uses(Release { place, manifest, .. }: &Release, removed: &[&RemovedApi]) -> Result<Vec<ApiUse>> {
    let candidates = manifest.split("\n---").filter(|text| removed.iter().any(|one| text.contains(&one.api_version)));
    let objects = candidates.map(|text| yaml::parse_all(text, &format!("the Helm release {place}")));
    let describe = |object: &Value| {
        let kind = object.text("/kind");
        let is_it = |one: &&&RemovedApi| object["apiVersion"] == one.api_version && one.kinds.contains_key(kind);
        Some(use_of(removed.iter().find(is_it)?, kind, Trace::Helm, place.clone()))
    };
    Ok(objects.collect::<Result<Vec<_>>>()?.iter().flatten().filter_map(describe).collect())
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD as BASE64;
    use http::StatusCode;
    use serde_json::json;

    use super::*;
    use crate::api::fake::FakeServer;
    use crate::api::transport::{Transport, answer};

    fn secret(name: &str, release: &str) -> Value {
        let data = json!({"release": BASE64.encode(BASE64.encode(release))});
        json!({"metadata": {"namespace": "a", "labels": {"name": name}}, "data": data})
    }

    #[tokio::test(start_paused = true)]
    async fn helm_releases_are_read_in_short_pages_past_an_expired_token_and_a_damaged_release() {
        let server = FakeServer::default();
        server.intercept(|_, request| {
            let manifest = "---\napiVersion: admissionregistration.k8s.io/v1beta1\nkind: ValidatingAdmissionPolicy\n";
            let old = secret("old", &json!({"manifest": manifest}).to_string());
            let (status, next, items) = match request.uri().query()?.split_once("limit=10&continue=")?.1 {
                "" => (StatusCode::OK, "expired", json!([secret("fine", "{}"), secret("damaged", "{")])),
                "expired" => (StatusCode::GONE, "fresh", Value::Null),
                _ => (StatusCode::OK, "", json!([old])),
            };
            Some(Ok(answer(status, &json!({"metadata": {"continue": next}, "items": items}))))
        });
        let Scan { found: uses, unread } = read(&server.api(), &[], 34..=34, false).await.0;
        assert_eq!(uses.iter().map(|found| (found.trace, &*found.place)).collect::<Vec<_>>(), [(Trace::Helm, "a/old")]);
        assert!(unread.iter().any(|reason| reason.contains("a/damaged is damaged")), "{unread:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn chart_constraints_are_read_also_where_no_api_is_removed() {
        let server = FakeServer::default();
        server.intercept(|_, _| {
            let chart =
                json!({"chart": {"metadata": {"name": "rancher", "version": "2.12.1", "kubeVersion": "< 1.34.0-0"}}});
            let items = [secret("ui", &chart.to_string()), secret("any", "{}"), secret("damaged", "{")];
            Some(Ok(answer(StatusCode::OK, &json!({"metadata": {}, "items": items}))))
        });
        let (uses, charts) = read(&server.api(), &[], RangeInclusive::new(34, 33), true).await;
        let Scan { found, unread } = charts.unwrap();
        assert_eq!(json!(found), json!([{"release": "a/ui", "chart": "rancher-2.12.1", "kubeVersion": "< 1.34.0-0"}]));
        assert_eq!((unread.len(), uses.unread.len()), (1, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn slow_metrics_are_awaited_only_from_a_server_that_is_ready() {
        for (readiness, is_read) in [(StatusCode::INTERNAL_SERVER_ERROR, false), (StatusCode::OK, true)] {
            // These are kube-apiserver's timeouts for dialling etcd, and for etcd's readiness check.
            let server = tower::service_fn(move |request: http::Request<bytes::Bytes>| async move {
                let (seconds, status) = if request.uri() == "/metrics" { (20, StatusCode::OK) } else { (2, readiness) };
                sleep(Duration::from_secs(seconds)).await;
                Ok(answer(status, &Value::Null))
            });
            let began = tokio::time::Instant::now();
            let found = calls(&Api::over(Transport::new(server), "fake"), &[]).await;
            assert_eq!((found[0].is_ok(), began.elapsed().as_secs() > 10), (is_read, is_read), "{found:?}");
        }
    }

    #[test]
    fn an_api_that_is_only_deprecated_is_no_finding() {
        let metrics = r#"apiserver_requested_deprecated_apis{group="",removed_release="",resource="endpoints",subresource="",version="v1"} 1
apiserver_requested_deprecated_apis{group="flowcontrol.apiserver.k8s.io",removed_release="1.32",resource="flowschemas",subresource="",version="v1beta3"} 1"#;
        let found: Vec<_> = callers(metrics, "cp1").into_iter().map(|one| (one.api, one.removed_in)).collect();
        assert_eq!(found, [("flowcontrol.apiserver.k8s.io/v1beta3 flowschemas".to_owned(), 32)]);
    }
}
