//! Changes that start cleanly and break what worked before.

use serde_json::json;

use super::kubelet::{assert_put_back, before_upgrade};
use super::{run, start, steps_of, tags, with_peers};
use crate::engine::fake::FakeMachine;
use crate::engine::journal::{Journal, State};
use crate::engine::machine::Machine;
use crate::engine::{DEFAULT_TIMEOUT, Engine, health};
use crate::error::Result;
use crate::kubeadm::addons::Addon;
use crate::model::json::JsonExt;
use crate::model::{Component, Signal, Step};

const OLD: [&str; 3] = ["v1.33.4"; 3];
const NEW_SERVER: &str = "kube-apiserver:v1.34.3";

async fn run_watched(machine: &FakeMachine, journal: &mut Journal) -> Result<()> {
    journal.baseline = health::baseline(machine, &steps_of(journal).collect::<Vec<_>>(), |_| true).await;
    run(machine, journal).await
}

#[tokio::test(start_paused = true)]
async fn a_new_api_server_that_takes_no_writes_is_put_back_with_the_cause() {
    let (machine, mut journal) = start();
    machine.breaks.replace(vec![(Signal::ApiWrites, NEW_SERVER)]);
    let error = run_watched(&machine, &mut journal).await.unwrap_err();
    assert!(error.cause.contains("[api-writes]") && error.cause.contains("401 Unauthorized"), "{error}");
    assert_eq!(tags(&machine)[1..], OLD);
}

#[tokio::test(start_paused = true)]
async fn a_new_minor_that_has_served_stays_and_its_regression_fails_the_run() {
    let (machine, mut journal) = start();
    machine.breaks.replace(vec![(Signal::ApiProbes, NEW_SERVER)]);
    let error = run_watched(&machine, &mut journal).await.unwrap_err();
    assert!(error.hint.unwrap().contains("--accept-unhealthy=api-probes"));
    assert_eq!((tags(&machine)[1..].join(" ").as_str(), journal.state), ("v1.34.3 v1.33.4 v1.33.4", State::Failed));
    assert!(journal.has_served_a_new_minor());
}

#[tokio::test(start_paused = true)]
async fn a_sync_that_breaks_any_signal_of_the_api_server_is_undone_whole() {
    for signal in Signal::of(Component::ApiServer) {
        let (machine, mut journal) = start();
        journal.standalone = true;
        machine.breaks.replace(vec![(*signal, NEW_SERVER)]);
        let error = run_watched(&machine, &mut journal).await.unwrap_err();
        assert!(error.cause.contains(&format!("[{signal}]")), "{error}");
        assert_eq!(tags(&machine)[1..], OLD, "{signal}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_signal_that_failed_before_the_run_holds_nothing_up() {
    let (machine, mut journal) = start();
    machine.breaks.replace(vec![(Signal::ApiProbes, "kube-apiserver")]);
    run_watched(&machine, &mut journal).await.unwrap();
    assert!(journal.baseline.contains(&Signal::ApiWrites) && !journal.baseline.contains(&Signal::ApiProbes));
}

#[tokio::test(start_paused = true)]
async fn a_scheduler_that_fails_its_probes_goes_back_alone() {
    let (machine, mut journal) = start();
    machine.breaks.replace(vec![(Signal::SchedulerProbes, "kube-scheduler:v1.34.3")]);
    run_watched(&machine, &mut journal).await.unwrap_err();
    assert_eq!(tags(&machine)[1..], ["v1.34.3", "v1.34.3", "v1.33.4"]);
}

#[tokio::test(start_paused = true)]
async fn a_kubelet_that_exits_after_it_has_reported_is_put_back() {
    let (machine, mut journal) = before_upgrade();
    machine.kubelet.borrow_mut().exits_later = Some("v1.34.3");
    let error = run_watched(&machine, &mut journal).await.unwrap_err();
    assert!(error.cause.contains("the kubelet does not stay up"), "{error}");
    assert_put_back(&machine, &journal);
}

#[tokio::test(start_paused = true)]
async fn a_coredns_that_does_not_roll_out_is_put_back_and_the_control_plane_stays() {
    let (machine, mut journal) = start();
    let image = || {
        let workload = machine.server.object(&Addon::CoreDns.workload()).unwrap();
        Addon::CoreDns.container(&workload).text("/image").to_owned()
    };
    let before = image();
    machine.server.edit(&Addon::CoreDns.workload(), &json!({"status": {"availableReplicas": 0}}));
    journal.baseline = [Signal::CoreDnsRollout].into();
    let error = run(&machine, &mut journal).await.unwrap_err();
    assert!(error.cause.contains("CoreDNS does not roll out") && error.hint.unwrap().contains("CoreDNS is back"));
    assert_eq!((image(), &*tags(&machine)[1]), (before, "v1.34.3"));
}

#[tokio::test(start_paused = true)]
async fn a_coredns_that_does_not_roll_out_is_reported_with_the_pod_and_node_that_hold_it_up() {
    let (machine, mut journal) = start();
    machine.server.edit(&Addon::CoreDns.workload(), &json!({"status": {"availableReplicas": 0}}));
    for (name, tag, ready) in [("stuck", "v1.12.1", "False"), ("fine", "v1.12.1", "True"), ("old", "v1.12.0", "False")]
    {
        let containers = json!([{"name": "coredns", "image": format!("registry.k8s.io/coredns/coredns:{tag}")}]);
        machine.server.put(json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": name, "namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}},
            "spec": {"nodeName": "w1", "containers": containers},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        }));
    }
    journal.baseline = [Signal::CoreDnsRollout].into();
    let error = run(&machine, &mut journal).await.unwrap_err();
    assert!(error.cause.ends_with("; see stuck on w1 (not ready)"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn only_the_named_static_pod_is_restarted() {
    let (machine, _) = start();
    machine.other_containers.replace(
        [("a", "kube-system/vip"), ("b", "kube-system/other")].map(|(id, pod)| (id.into(), pod.into())).into(),
    );
    let step = Step::RestartStaticPod { pod: "kube-system/vip".into() };
    Engine { machine: &machine, timeout: DEFAULT_TIMEOUT }.perform(&step).await.unwrap();
    assert_eq!(machine.containers_of("kube-system/vip").await.unwrap(), ["a again".to_owned()].into());
    assert_eq!(machine.containers_of("kube-system/other").await.unwrap(), ["b".to_owned()].into());
}

#[tokio::test(start_paused = true)]
async fn an_etcd_that_has_raised_the_space_alarm_goes_back_and_the_alarm_is_disarmed() {
    let (machine, mut journal) = with_peers();
    machine.breaks.replace(vec![(Signal::ApiWrites, "etcd:3.6.5-0")]);
    *machine.before_call.borrow_mut() = Box::new(|machine| {
        if machine.running_image(Component::Etcd).is_some_and(|image| image.ends_with("3.6.5-0")) {
            machine.peers.borrow_mut()[0].status.as_mut().unwrap().alarms = vec!["memberID:1 alarm:NOSPACE ".into()];
        }
    });
    run_watched(&machine, &mut journal).await.unwrap_err();
    assert_eq!(tags(&machine)[0], "3.5.21-0");
    assert!(machine.peers.borrow()[0].status.as_ref().unwrap().alarms.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_old_kubelet_is_started_again_only_if_it_has_rejected_its_static_pods() {
    for (breaks, starts) in [(vec![], 2), (vec![(Signal::StaticPods, "kube-apiserver")], 3)] {
        let (machine, mut journal) = before_upgrade();
        if let Step::StartKubelet { components, .. } = &mut journal.steps.last_mut().unwrap().step {
            components.push(Component::ApiServer);
        }
        journal.baseline = [Signal::KubeletStarted, Signal::StaticPods].into();
        machine.kubelet.borrow_mut().exits_later = Some("v1.34.3");
        machine.breaks.replace(breaks);
        run(&machine, &mut journal).await.unwrap_err();
        assert_put_back(&machine, &journal);
        assert_eq!(machine.kubelet.borrow().starts, starts);
    }
}
