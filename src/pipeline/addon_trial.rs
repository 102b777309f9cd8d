//! The part of the `AddonPods` check that needs the API server: it tries the add-ons' new pods against admission.

use futures::future::join_all;
use serde_json::Value;

use crate::api::{Api, WriteMode};
use crate::checks::{ADDON_PODS, Finding};
use crate::kubeadm::addons::{self, Addon};
use crate::model::Step;
use crate::model::json::JsonExt;

/// A pod of each add-on whose pods these steps replace.
pub fn new_pods(steps: &[Step]) -> Vec<(Addon, Value)> {
    let new_pod = |step: &Step| {
        let Step::PutObject { object, before: Some(before), after } = step else { return None };
        let addon = Addon::ALL.into_iter().find(|addon| addon.workload() == *object)?;
        Some((addon, addons::new_pod(before, after)?))
    };
    steps.iter().filter_map(new_pod).collect()
}

/// Creates each pod as a server-side dry run, which finds webhooks, policies and quotas too.
pub async fn try_pods(api: &Api, pods: &[(Addon, Value)]) -> Vec<Finding> {
    let try_pod = async |(addon, pod): &(Addon, Value)| {
        let cause = api.create(pod, WriteMode::Probe).await.err()?.cause;
        let message = format!("{} would lose a pod and get no new one: {cause}", addon.name());
        let fix = format!("exempt {} from what refuses it", pod.text("/metadata/namespace"));
        Some(Finding::blocker(ADDON_PODS, message, fix))
    };
    join_all(pods.iter().map(try_pod)).await.into_iter().flatten().collect()
}

/// As [`try_pods`], and says how to pass over a refusal, which the rollback itself may repair.
pub async fn try_for_rollback(api: &Api, pods: &[(Addon, Value)], ignored_checks: &[String]) -> Vec<Finding> {
    let waive = |finding: Finding| {
        let fix = format!("{}; if the rollback repairs that, pass --ignore-preflight-errors={ADDON_PODS}", finding.fix);
        Finding { fix, ..finding }.unless_ignored_by_name(ignored_checks)
    };
    try_pods(api, pods).await.into_iter().map(waive).collect()
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use serde_json::json;

    use super::*;
    use crate::api::fake::FakeServer;
    use crate::api::transport::answer;
    use crate::checks::Severity;

    #[tokio::test]
    async fn a_rollback_is_refused_if_admission_rejects_the_pod_that_it_brings_back() {
        let server = FakeServer::default();
        server.intercept(|_, request| {
            if request.uri().path() == "/readyz" {
                return Some(Ok(answer(StatusCode::OK, &Value::Null)));
            }
            assert_eq!(request.uri().path(), "/api/v1/namespaces/kube-system/pods");
            assert!(request.uri().query()?.contains("dryRun=All"));
            let pod: Value = serde_json::from_slice(request.body()).unwrap();
            assert_eq!(pod["metadata"]["labels"]["k8s-app"], "kube-proxy");
            Some(Ok(match pod.text("/spec/containers/0/image") {
                "banned" => answer(StatusCode::FORBIDDEN, &json!({"message": "policy images denied the request"})),
                _ => answer(StatusCode::CREATED, &pod),
            }))
        });
        let workload = |image: &str| {
            let template =
                json!({"metadata": {"labels": {"k8s-app": "kube-proxy"}}, "spec": {"containers": [{"image": image}]}});
            let metadata = json!({"name": "kube-proxy", "namespace": "kube-system"});
            json!({"kind": "DaemonSet", "metadata": metadata, "spec": {"template": template}})
        };
        let findings = async |from, to, ignored: &[String]| {
            let object = Addon::KubeProxy.workload();
            let step = Step::PutObject { object, before: Some(workload(from)), after: workload(to) };
            try_for_rollback(&server.api(), &new_pods(&[step]), ignored).await
        };
        let found = findings("allowed", "banned", &[]).await;
        assert_eq!(found[0].severity, Severity::Blocker);
        assert!(found[0].message.starts_with("kube-proxy ") && found[0].message.contains("policy images denied"));
        assert_eq!(findings("allowed", "banned", &[ADDON_PODS.into()]).await[0].severity, Severity::Warning);
        assert_eq!(findings("banned", "allowed", &[]).await, []);
        assert_eq!(findings("banned", "banned", &[]).await, [], "an unchanged template replaces no pod");
    }
}
