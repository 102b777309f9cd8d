//! Soaks, commits and rollbacks on a simulated cluster.

use http::StatusCode;
use serde_json::json;

use super::simulation::{Simulation, new, object, old, pod_ref, ready, releases};
use crate::api::transport::answer;
use crate::cluster::history::{self, RunState};
use crate::cluster::soak;
use crate::cluster::way_back::{Closed, WayBack};
use crate::error::{Kind, Result};
use crate::model::{Goal, ObjectRef, SoakStep, Version};
use crate::node::inputs::Action;
use crate::transport::fake::Fault;

impl Simulation {
    async fn upgrade(&mut self, target: Version, soak: Option<SoakStep>) -> Result<()> {
        (self.options.goal, self.options.target, self.options.soak) = (Goal::Upgrade, target, soak);
        self.roll().await
    }

    async fn roll_back(&mut self, target: Version, force: bool) -> Result<()> {
        (self.options.goal, self.options.target, self.options.soak, self.options.force) =
            (Goal::Rollback, target, None, force);
        self.roll().await
    }

    async fn way_back(&self) -> Result<WayBack, Closed> {
        WayBack::find(&history::read(&self.server.api()).await.unwrap())
    }

    async fn state(&self) -> RunState {
        history::current(&history::read(&self.server.api()).await.unwrap()).unwrap().state
    }

    /// The jobs since the last call, as `node action`.
    fn take_jobs(&self) -> Vec<String> {
        self.transport.jobs.take().into_iter().map(|(node, action, _)| format!("{node} {action:?}")).collect()
    }

    fn assert_all_at(&self, version: &Version, case: &str) {
        for (name, node) in self.transport.nodes.borrow().iter() {
            let versions = [Some(&node.kubelet), node.control_plane.as_ref(), node.soaking.as_ref()];
            assert!(versions.into_iter().flatten().all(|found| found == version), "{case}: {name}");
        }
        assert_eq!((&*self.transport.addons.borrow(), self.marked_nodes()), (version, [].into()), "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_minor_goes_back_only_with_force_in_reverse_order_and_only_once() {
    let mut cluster = Simulation::new(2, 3);
    assert_eq!(cluster.roll_back(old(), true).await.unwrap_err().kind, Kind::Refused);
    cluster.upgrade(new(), None).await.unwrap();
    let found = cluster.way_back().await.unwrap();
    assert_eq!((found.upgrade.target, found.needs_force, found.control_planes, found.drains), (old(), true, 2, 5));
    cluster.take_jobs();
    assert!(cluster.roll_back(old(), false).await.unwrap_err().cause.contains("NewMinorHasServed"));
    for _ in 0..2 {
        cluster.roll_back(old(), true).await.unwrap();
    }
    let kubelets = ["w3", "w2", "w1", "cp2", "cp1"].map(|node| format!("{node} Kubelet"));
    let rest = ["cp1 Addons", "cp2 ControlPlane", "cp1 ControlPlane"].map(String::from);
    assert_eq!(cluster.take_jobs(), [&kubelets[..], &rest].concat());
    cluster.assert_all_at(&old(), "");
    assert_eq!((cluster.state().await, cluster.way_back().await), (RunState::RolledBack, Err(Closed::RolledBack)));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_killed_at_any_call_is_finished_by_a_rerun() {
    let releases = releases();
    for call in 0.. {
        let (mut cluster, case) = (Simulation::at(&old(), 2, 1, releases.clone()), format!("at call {call}"));
        cluster.upgrade(new(), None).await.unwrap();
        cluster.take_jobs();
        cluster.transport.calls.break_call(Some((call, Fault::Kill)));
        let _ = cluster.roll_back(old(), true).await;
        if cluster.transport.calls.count() <= call {
            return assert!(call > 100, "a rollback has only {call} calls");
        }
        cluster.transport.calls.break_call(None);
        assert_eq!(cluster.roll_back(old(), true).await, Ok(()), "{case}");
        cluster.assert_all_at(&old(), &case);
        assert_eq!((cluster.upgraded_kubelets().len(), cluster.state().await), (3, RunState::RolledBack), "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_roll_goes_back_from_its_failed_node_although_the_health_check_fails_at_the_start() {
    let (mut cluster, earlier) =
        (Simulation::at(&Version::kubernetes(34, 0), 1, 2, releases()), Version::kubernetes(34, 0));
    cluster.health.fails_for.replace(Some("w1"));
    cluster.upgrade(new(), None).await.unwrap_err();
    cluster.take_jobs();
    cluster.health.fails_for.replace(Some(""));
    cluster.roll_back(earlier.clone(), false).await.unwrap();
    assert_eq!(cluster.take_jobs(), ["w1 Kubelet", "cp1 Addons", "cp1 ControlPlane"]);
    cluster.assert_all_at(&earlier, "");
}

#[tokio::test(start_paused = true)]
async fn later_rolls_to_the_same_version_go_back_with_the_upgrade_and_syncs_do_not_hide_it() {
    let mut cluster = Simulation::new(1, 2);
    for selector in [Some("pool=w1"), None] {
        cluster.options.node_selector = selector.map(String::from);
        cluster.upgrade(new(), None).await.unwrap();
    }
    let (api, mut runs) = (cluster.server.api(), history::read(&cluster.server.api()).await.unwrap());
    for number in 0..25 {
        let sync = Goal::Sync { renew_certs: false, all_nodes: false };
        history::prune(&api, &runs).await;
        let run = history::Run::after(&runs, sync, (new(), new()), &number.to_string());
        run.store(&api).await.unwrap();
        runs = history::read(&api).await.unwrap();
    }
    assert_eq!((runs.len(), history::last_upgrade(&runs).len()), (21, 1));
    cluster.roll_back(old(), true).await.unwrap();
    cluster.assert_all_at(&old(), "");
}

#[tokio::test(start_paused = true)]
async fn a_patch_that_broke_a_controller_goes_back_from_the_control_plane_and_a_rerun_takes_in_what_was_left_out() {
    let (mut cluster, earlier) =
        (Simulation::at(&Version::kubernetes(34, 0), 1, 2, releases()), Version::kubernetes(34, 0));
    cluster.upgrade(new(), None).await.unwrap();
    cluster.take_jobs();
    cluster.edit_node("cp1", |node| node.is_unhealthy = true);
    for selector in [Some("pool=w1"), None] {
        cluster.options.node_selector = selector.map(String::from);
        cluster.roll_back(earlier.clone(), false).await.unwrap();
    }
    assert_eq!(cluster.take_jobs(), ["cp1 ControlPlane", "w1 Kubelet", "cp1 Addons", "w2 Kubelet", "cp1 Kubelet"]);
}

#[tokio::test(start_paused = true)]
async fn a_stored_version_that_no_journal_can_take_back_blocks_the_rollback() {
    let mut cluster = Simulation::new(1, 0);
    cluster.upgrade(new(), None).await.unwrap();
    let config = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v1.34.3";
    cluster.server.edit(&ObjectRef::config_map("kubeadm-config"), &json!({"data": {"ClusterConfiguration": config}}));
    assert!(cluster.roll_back(old(), true).await.unwrap_err().cause.contains("kubeadm-config names v1.34.3"));
}

#[tokio::test(start_paused = true)]
async fn a_roll_over_two_minors_goes_back_one_and_the_next_upgrade_discards_what_was_kept() {
    let oldest = Version::kubernetes(32, 0);
    let mut cluster = Simulation::at(&oldest, 1, 1, releases());
    cluster.options.via = vec![old()];
    cluster.upgrade(new(), None).await.unwrap();
    assert_eq!(cluster.way_back().await.unwrap().upgrade.target, old());
    cluster.roll_back(old(), true).await.unwrap();
    let node = cluster.transport.nodes.borrow()["cp1"].clone();
    assert_eq!((node.control_plane, node.kubelet), (Some(old()), oldest));

    let mut cluster = Simulation::new(1, 1);
    for version in [Version::kubernetes(34, 0), new()] {
        cluster.upgrade(version.clone(), None).await.unwrap();
        assert_eq!(Vec::from_iter(cluster.transport.nodes.borrow()["w1"].kept.keys()), [&version]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_api_server_goes_back_under_a_newer_kubelet_or_kube_proxy() {
    let mut cluster = Simulation::new(1, 2);
    cluster.upgrade(new(), None).await.unwrap();
    cluster.add_node("joined", false, &new());
    let error = cluster.roll_back(old(), true).await.unwrap_err();
    assert!(error.kind == Kind::Refused && error.cause.contains("newer than the target: joined"), "{error}");
    cluster.server.remove(&ObjectRef::node("joined"));

    let spec = json!({"nodeName": "w9", "containers": [{"name": "kube-proxy", "image": "r/kube-proxy:v1.34.3"}]});
    let proxy = json!({"metadata": {"labels": {"k8s-app": "kube-proxy"}}, "spec": spec});
    cluster.server.put(object("v1", "Pod", "kube-system", "proxy", proxy));
    cluster.server.remove(&pod_ref("web-2"));
    *cluster.transport.on_job.borrow_mut() = Box::new(|server, job| {
        assert_ne!(job.action, Action::ControlPlane);
        if job.node == "w2" {
            server.edit(&ObjectRef::node("w1"), &ready(false));
        }
    });
    assert!(cluster.roll_back(old(), true).await.unwrap_err().cause.contains("still newer than v1.33.4: w1"));
    cluster.server.edit(&ObjectRef::node("w1"), &ready(true));
    assert!(cluster.roll_back(old(), true).await.unwrap_err().cause.contains("kube-proxy is newer than v1.33.4 on w9"));
}

#[tokio::test(start_paused = true)]
async fn a_soak_moves_only_control_planes_survives_a_sync_and_ends_by_commit_or_rollback() {
    let mut cluster = Simulation::new(2, 1);
    for ends_with_commit in [false, true] {
        for _ in 0..2 {
            assert_eq!(cluster.upgrade(new(), Some(SoakStep::Begin)).await, Err(soak::begun()));
        }
        assert_eq!(cluster.take_jobs(), ["cp1 ControlPlane", "cp2 ControlPlane"]);
        let error = cluster.upgrade(new(), None).await.unwrap_err();
        assert!(error.kind == Kind::Refused && error.cause.contains("kubewinch cluster commit"), "{error}");
        cluster.edit_node("w1", |node| node.has_pending_config = true);
        (cluster.options.goal, cluster.options.target) = (Goal::Sync { renew_certs: false, all_nodes: false }, old());
        cluster.roll().await.unwrap();
        assert_eq!((cluster.take_jobs(), cluster.state().await), (vec!["w1 Kubelet".to_owned()], RunState::Soaking));
        if ends_with_commit {
            cluster.add_node("cp3", true, &old());
            let target = soak::to_commit(&history::read(&cluster.server.api()).await.unwrap()).unwrap();
            cluster.upgrade(target, Some(SoakStep::Commit)).await.unwrap();
            cluster.assert_all_at(&new(), "commit");
            assert!(cluster.state().await == RunState::Done && cluster.way_back().await.unwrap().needs_force);
        } else {
            cluster.roll_back(old(), false).await.unwrap();
            assert_eq!(cluster.take_jobs(), ["cp2 ControlPlane", "cp1 ControlPlane"]);
            assert!(soak::to_commit(&history::read(&cluster.server.api()).await.unwrap()).is_err());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_soak_is_refused_with_its_reason() {
    let at = Version::kubernetes;
    for (from, to, reason) in [
        (at(34, 0), new(), "no older minor to emulate"),
        (at(32, 0), new(), "several minors"),
        (at(30, 3), at(31, 4), "cannot emulate"),
        (old(), new(), "alpha gates or APIs, and these are on: Early"),
    ] {
        let mut cluster = Simulation::at(&from, 1, 0, releases());
        cluster.options.via = vec![old()];
        cluster.override_api(|_, request| {
            let gates = [("Early", "ALPHA", 1), ("Off", "ALPHA", 0), ("Late", "BETA", 1)];
            let lines = gates.map(|(name, stage, is_on)| {
                format!("kubernetes_feature_enabled{{name={name:?},stage={stage:?}}} {is_on}")
            });
            match request.uri().path() {
                "/metrics" => Some(Ok(http::Response::new(lines.join("\n").into()))),
                path => path.ends_with("apiservices").then(|| Ok(answer(StatusCode::OK, &json!({"metadata": {}})))),
            }
        });
        let error = cluster.upgrade(to, Some(SoakStep::Begin)).await.unwrap_err();
        assert!(error.kind == Kind::Refused && error.cause.contains(reason), "{error}");
    }
}
