//! Swaps with a stand-in API server.

use std::cell::Cell;
use std::rc::Rc;

use super::*;
use crate::engine::stand_in::{REMOVAL_AT_BOOT, remove_unless_needed};

/// The upgrade with a stand-in, whose command has this flag. etcd is replaced only if asked for.
fn start_with_stand_in(flag: &str, replaces_etcd: bool) -> (FakeMachine, Journal) {
    let (machine, journal) = start();
    let mut steps = vec![Step::StartStandIn { manifest: stand_in_manifest("v1.34.3", flag), of_present: None }];
    steps.extend(steps_of(&journal));
    for step in &mut steps {
        if let Step::SwapPods { pods, .. } = step {
            pods.retain(|pod| replaces_etcd || pod.component != Component::Etcd);
        }
    }
    (machine, Journal::new(journal.node, journal.from, journal.to, steps))
}

fn stand_in_manifest(tag: &str, flag: &str) -> String {
    format!(
        "{{kind: Pod, spec: {{containers: [{{name: kube-apiserver-stand-in, image: 'r/a:{tag}', command: [a, {flag}]}}]}}}}"
    )
}

/// The upgrade with the default's optional stand-in. `present_flag` is in the one that is made from the present manifest.
fn start_with_optional_stand_in(flag: &str, present_flag: &str) -> (FakeMachine, Journal) {
    let (machine, mut journal) = start_with_stand_in(flag, true);
    if let Step::StartStandIn { of_present, .. } = &mut journal.steps[0].step {
        *of_present = Some(stand_in_manifest("v1.33.4", present_flag));
    }
    (machine, journal)
}

fn stand_in_serves(machine: &FakeMachine) -> bool {
    machine.redirects.get() && machine.running_image(Component::StandIn).is_some()
}

fn require_a_server_at_every_call(machine: &FakeMachine) {
    *machine.before_call.borrow_mut() = Box::new(|machine| {
        assert!(stand_in_serves(machine) || machine.running_image(Component::ApiServer).is_some());
    });
}

#[track_caller]
fn assert_nothing_is_left(machine: &FakeMachine) {
    assert!(!machine.disk().exists(Component::StandIn.manifest()) && !machine.disk().exists(REMOVAL_AT_BOOT));
    assert!(!machine.redirects.get() && !machine.has_watchdog.get());
}

#[tokio::test(start_paused = true)]
async fn a_server_answers_throughout_a_swap_and_throughout_its_undo() {
    for crashes in [false, true] {
        let (machine, mut journal) = start_with_stand_in("--v=2", false);
        if crashes {
            make_crash(&mut journal, Component::ApiServer);
        }
        require_a_server_at_every_call(&machine);
        assert_eq!(run(&machine, &mut journal).await.is_err(), crashes);
        assert_eq!(tags(&machine)[1], if crashes { "v1.33.4" } else { "v1.34.3" });
        assert_nothing_is_left(&machine);
    }
}

#[tokio::test(start_paused = true)]
async fn the_stand_in_serves_until_the_old_api_server_is_gone_and_only_then_is_etcd_stopped() {
    let (machine, mut journal) = start_with_stand_in("--v=2", true);
    let old_etcd = machine.disk().require(Component::Etcd.manifest()).unwrap();
    let served_alone = Rc::new(Cell::new(false));
    let seen = served_alone.clone();
    *machine.before_call.borrow_mut() = Box::new(move |machine| {
        let has_old_etcd = machine.disk().require(Component::Etcd.manifest()).unwrap() == old_etcd;
        let serves_alone = stand_in_serves(machine) && machine.running_image(Component::ApiServer).is_none();
        seen.set(seen.get() || (has_old_etcd && serves_alone));
        assert!(has_old_etcd || seen.get());
    });
    run(&machine, &mut journal).await.unwrap();
    assert!(served_alone.get());
}

#[tokio::test(start_paused = true)]
async fn a_release_that_cannot_start_ends_the_run_before_any_pod_is_stopped() {
    let (machine, mut journal) = start_with_stand_in(BAD_FLAG, true);
    let (before, starts) = (tags(&machine), machine.starts());
    let error = run(&machine, &mut journal).await.unwrap_err();
    assert!(error.cause.contains(&format!("unknown flag: {BAD_FLAG}")), "{error}");
    assert_eq!((tags(&machine), machine.starts()), (before, starts + 1));
    assert_nothing_is_left(&machine);
}

#[tokio::test(start_paused = true)]
async fn after_a_kill_at_any_call_the_watchdog_removes_the_stand_in_and_a_rerun_finishes() {
    for calls in 0.. {
        let (machine, journal) = start_with_stand_in("--v=2", true);
        let Some(mut left) = killed_at(calls, &machine, journal).await else { return assert!(calls > 40) };
        assert!(machine.has_watchdog.get() || !machine.disk().exists(Component::StandIn.manifest()));
        // Every other time, the rerun comes before the watchdog has acted.
        if calls % 2 == 0 {
            remove_unless_needed(&machine).await.unwrap();
            assert_nothing_is_left(&machine);
        }
        run(&machine, &mut left).await.unwrap();
        assert_all_done(&machine, steps_of(&left));
        assert_nothing_is_left(&machine);
    }
}

#[tokio::test(start_paused = true)]
async fn the_watchdog_keeps_a_stand_in_that_is_the_only_healthy_server() {
    let mut kept = 0;
    for calls in 0.. {
        let (machine, mut journal) = start_with_stand_in("--v=2", true);
        make_crash(&mut journal, Component::ApiServer);
        if killed_at(calls, &machine, journal).await.is_none() {
            break;
        }
        remove_unless_needed(&machine).await.unwrap();
        machine.idle();
        assert_ne!(stand_in_serves(&machine), machine.running_image(Component::ApiServer).is_some(), "{calls} calls");
        kept += usize::from(stand_in_serves(&machine));
    }
    assert!(kept > 0);
}

#[tokio::test(start_paused = true)]
async fn the_watchdog_leaves_the_port_closed_while_etcd_is_away() {
    let mut cases = 0;
    for calls in 0.. {
        let (machine, mut journal) = start_with_stand_in("--v=2", true);
        make_crash(&mut journal, Component::Etcd);
        if killed_at(calls, &machine, journal).await.is_none() {
            break;
        }
        let is_closed = !machine.redirects.get();
        remove_unless_needed(&machine).await.unwrap();
        if is_closed && machine.running_image(Component::Etcd).is_none() {
            assert!(!machine.redirects.get(), "{calls} calls");
            cases += 1;
        }
    }
    assert!(cases > 0);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_was_stopped_before_the_swap_starts_its_stand_in_again() {
    let (machine, mut journal) = start_with_stand_in("--v=2", false);
    require_a_server_at_every_call(&machine);
    let engine = Engine { machine: &machine, timeout: DEFAULT_TIMEOUT };
    engine.run(&mut journal, &|| machine.redirects.get()).await.unwrap_err();
    assert_nothing_is_left(&machine);
    run(&machine, &mut journal).await.unwrap();
    assert_eq!(tags(&machine)[1], "v1.34.3");
}

#[tokio::test(start_paused = true)]
async fn a_rerun_does_not_start_the_stand_in_of_a_failed_run() {
    let (machine, mut failed) = start_with_stand_in("--v=2", false);
    make_crash(&mut failed, Component::ApiServer);
    run(&machine, &mut failed).await.unwrap_err();
    let rerun = start().1.begin(machine.disk()).unwrap();
    assert_eq!(rerun.started, failed.started);
    assert!(!steps_of(&rerun).any(|step| matches!(step, Step::StartStandIn { .. })));
}

#[tokio::test(start_paused = true)]
async fn by_default_a_stand_in_stops_the_run_only_if_one_of_the_present_manifest_works() {
    for (present_flag, ends_at) in [("--v=2", "v1.33.4"), (BAD_FLAG, "v1.34.3")] {
        let (machine, mut journal) = start_with_optional_stand_in(BAD_FLAG, present_flag);
        let outcome = run(&machine, &mut journal).await;
        assert_eq!((outcome.is_ok(), tags(&machine)[1].as_str()), (present_flag == BAD_FLAG, ends_at));
        assert_eq!(crate::report::take_deviations().len(), usize::from(outcome.is_ok()));
        assert_nothing_is_left(&machine);
    }
}

#[tokio::test(start_paused = true)]
async fn a_redirect_that_gets_no_connection_is_given_up_by_default_and_stops_a_run_that_asked_for_it() {
    let cases =
        [(start_with_optional_stand_in("--v=2", "--v=2"), "v1.34.3"), (start_with_stand_in("--v=2", true), "v1.33.4")];
    for ((machine, mut journal), ends_at) in cases {
        machine.redirect_is_ineffective.set(true);
        *machine.before_call.borrow_mut() = Box::new(|machine| {
            assert!(!machine.redirects.get() || machine.running_image(Component::ApiServer).is_some());
        });
        assert_eq!(run(&machine, &mut journal).await.is_ok(), ends_at == "v1.34.3");
        assert_eq!(tags(&machine)[1], ends_at);
        assert_nothing_is_left(&machine);
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_kill_at_any_call_of_giving_up_the_stand_in_a_rerun_finishes() {
    for calls in 0.. {
        let (machine, journal) = start_with_optional_stand_in(BAD_FLAG, BAD_FLAG);
        let Some(mut left) = killed_at(calls, &machine, journal).await else { return assert!(calls > 40) };
        run(&machine, &mut left).await.unwrap();
        assert_eq!(tags(&machine)[1], "v1.34.3");
        assert_nothing_is_left(&machine);
    }
}

#[test]
fn a_stand_in_that_exits_over_a_file_of_the_real_server_is_told_from_one_with_a_fault_of_its_own() {
    let command = ["kube-apiserver", "--audit-policy-file=/etc/audit/policy.yaml", "--client-ca-file=/pki/ca.crt"];
    let pod = serde_json::json!({"spec": {"containers": [{"name": "kube-apiserver", "command": command}]}});
    let real = crate::kubeadm::manifest::Manifest::of(Component::ApiServer, pod);
    let blames = |reason: &str| {
        let log =
            format!("  I0102 Loaded a new CA Bundle /pki/ca.crt\n  E0102 run.go:72] \"command failed\" err={reason}");
        crate::engine::stand_in::blames_a_shared_file(&crate::error::Error::failed(log), &real)
    };
    assert!(blames("loading audit policy file: failed decoding: from file /etc/audit/policy.yaml"));
    assert!(!blames("ensureLogFile: open /var/log/audit/stand-in-api.log: is a directory"));
}
