//! Refuses to change an add-on whose new pods admission would reject. Its controller deletes an old pod before it creates
//! the new one, so a node would be left with no kube-proxy.

use futures::future::join_all;
use serde_json::Value;

use super::mirror_pods::restrictive_level;
use super::{ADDON_PODS, CheckContext, Finding, Findings};
use crate::api::{Api, WriteMode};
use crate::kubeadm::addons::{self, Addon};
use crate::model::json::JsonExt;
use crate::model::{Component, Step};

/// Predicts what Pod Security does. Both restrictive levels forbid the host's network, which kube-proxy needs.
pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(level) = restrictive_level(context) else { return };
    let local = context.manifest(Component::ApiServer);
    let mut servers = context.facts.mirror_pods(Component::ApiServer).map(|(_, pod)| pod).chain(local);
    let may_be_exempt = servers.any(|server| server.flag("admission-control-config-file").is_some());
    for (addon, _) in context.addon_pods.iter().filter(|(_, pod)| pod["spec"]["hostNetwork"] == true) {
        let fault =
            format!("kube-system enforces Pod Security level {level}, which rejects {}'s new pods", addon.name());
        if !may_be_exempt {
            findings.block(fault, "label kube-system pod-security.kubernetes.io/enforce=privileged");
        } else if context.is_preview {
            findings.unchecked(
                format!("{fault} unless the AdmissionConfiguration exempts them"),
                "none: a real run tries such a pod with a server-side dry run before it changes the add-on",
            );
        }
    }
}

/// Creates each pod as a server-side dry run, which finds webhooks, policies and quotas too.
pub async fn try_pods(api: &Api, pods: &[(Addon, Value)]) -> Vec<Finding> {
    let try_pod = async |(addon, pod): &(Addon, Value)| {
        let cause = api.create(pod, WriteMode::Probe).await.err()?.cause;
        let message = format!("{} would lose a pod and get no new one: {cause}", addon.name());
        Some(Finding::blocker(
            ADDON_PODS,
            message,
            format!("exempt {} from what refuses it", pod.text("/metadata/namespace")),
        ))
    };
    join_all(pods.iter().map(try_pod)).await.into_iter().flatten().collect()
}

/// As [`try_pods`], for the steps of a rollback.
pub async fn try_rollback(api: &Api, steps: &[Step], ignored_checks: &[String]) -> Vec<Finding> {
    let new_pod = |step: &Step| {
        let Step::PutObject { object, before: Some(before), after } = step else { return None };
        let addon = Addon::ALL.into_iter().find(|addon| addon.workload() == *object)?;
        Some((addon, addons::new_pod(before, after)?))
    };
    let waive = |finding: Finding| {
        let fix = format!("{}; if the rollback repairs that, pass --ignore-preflight-errors={ADDON_PODS}", finding.fix);
        Finding { fix, ..finding }.unless_ignored_by_name(ignored_checks)
    };
    try_pods(api, &Vec::from_iter(steps.iter().filter_map(new_pod))).await.into_iter().map(waive).collect()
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
            try_rollback(&server.api(), &[step], ignored).await
        };
        let found = findings("allowed", "banned", &[]).await;
        assert_eq!(found[0].severity, Severity::Blocker);
        assert!(found[0].message.starts_with("kube-proxy ") && found[0].message.contains("policy images denied"));
        assert_eq!(findings("allowed", "banned", &[ADDON_PODS.into()]).await[0].severity, Severity::Warning);
        assert_eq!(findings("banned", "allowed", &[]).await, []);
        assert_eq!(findings("banned", "banned", &[]).await, [], "an unchanged template replaces no pod");
    }
}
