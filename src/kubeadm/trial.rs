//! Command lines that make a component load and validate its real flags and files, and exit before it can act.
//!
//! None of these components has a flag for that. So each gets one setting that ends it after its validation, and no
//! address that it could reach, in case a release should go further.

use std::path::{Path, PathBuf};

use super::kubelet_command::Flag;
use super::manifest::Manifest;
use super::rejections::Exit;
use crate::model::Component;
use crate::model::json::JsonExt;

/// It listens on no port, and can reach no API server.
const DISCONNECTED: [&str; 2] = ["--secure-port=0", "--master=https://127.0.0.1:0"];
/// The scheduler writes its configuration once it has built its plugins, and exits.
const SCHEDULER_STOP: [&str; 1] = ["--write-config-to=/dev/null"];
/// Leader election, which comes before any controller, refuses these times.
const CONTROLLER_MANAGER_STOP: [&str; 3] =
    ["--leader-elect=true", "--leader-elect-lease-duration=1s", "--leader-elect-renew-deadline=2s"];
/// The kubelet takes its lock before it touches the host. None of these files can exist.
const KUBELET_STOP: [&str; 4] = [
    "--lock-file=/dev/null/lock",
    "--kubeconfig=/dev/null/kubeconfig",
    "--bootstrap-kubeconfig=",
    "--container-runtime-endpoint=unix:///dev/null/socket",
];
/// What the controller manager and the kubelet print when they get that far, in lower case.
const STOP_MESSAGES: [&str; 2] = ["leaseduration must be greater than renewdeadline", "unable to acquire file lock"];

/// Whether a component has accepted its flags and files.
pub fn has_passed(exit: &Exit) -> bool {
    let output = exit.output.to_lowercase();
    exit.succeeded || STOP_MESSAGES.iter().any(|message| output.contains(message))
}

/// Returns the command that tries a controller manager or a scheduler, or the reason why there is none.
pub fn pod_command(manifest: &Manifest) -> Result<Vec<String>, &'static str> {
    let container = manifest.container();
    let words: Vec<_> =
        container.items("/command").iter().chain(container.items("/args")).map(|w| w.text("")).collect();
    let program = container.items("/command").first().map(|word| Path::new(word.text("")));
    if !program.is_some_and(|program| program.ends_with(manifest.component.name())) {
        return Err("its container starts another program, which might not pass flags on");
    }
    if words.iter().any(|word| word.contains("$(")) {
        return Err("its command has a variable, which only the kubelet expands");
    }
    if manifest.pod.items("/spec/containers").len() + manifest.pod.items("/spec/initContainers").len() > 1 {
        return Err("its pod has other containers, which may write its files");
    }
    let stop = if manifest.component == Component::Scheduler { &SCHEDULER_STOP[..] } else { &CONTROLLER_MANAGER_STOP };
    // The last value of a flag counts.
    Ok([&words, &DISCONNECTED[..], stop].concat().into_iter().map(str::to_owned).collect())
}

/// Each path in the component's container that comes from the host, with its path there.
pub fn host_mounts(manifest: &Manifest) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let inside = manifest.container().items("/volumeMounts").iter().map(|mount| mount.text("/mountPath"));
    inside.filter_map(|inside| Some((inside.into(), manifest.host_path(inside)?)))
}

/// Returns the arguments that try a kubelet with `config` as its configuration file. It writes only in `scratch`.
pub fn kubelet_arguments(flags: &[Flag], config: Option<&Path>, scratch: &Path) -> Vec<String> {
    let real = flags.iter().map(|Flag { name, value, .. }| format!("--{name}={value}"));
    let paths = [("config", config), ("root-dir", Some(scratch)), ("cert-dir", Some(scratch))];
    let paths = paths.into_iter().filter_map(|(name, path)| Some(format!("--{name}={}", path?.display())));
    real.chain(paths).chain(KUBELET_STOP.map(str::to_owned)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::kubeadm::shape::flag_values;

    fn pod(component: Component, mut container: Value) -> Manifest {
        container["name"] = component.name().into();
        Manifest::of(component, json!({"spec": {"containers": [container]}}))
    }

    fn last_value(words: &[String], name: &str) -> String {
        flag_values(words.iter().map(String::as_str)).into_iter().rfind(|(found, _)| found == name).unwrap().1
    }

    #[test]
    fn the_operators_flags_are_kept_and_cannot_let_a_trial_act() {
        let container = json!({
            "command": ["/usr/local/bin/kube-controller-manager", "--controllers=*,-ttl"],
            "args": ["--leader-elect=false", "--master=https://10.0.0.1", "--secure-port=10257"],
        });
        let command = pod_command(&pod(Component::ControllerManager, container)).unwrap();
        let values = ["controllers", "leader-elect", "master", "secure-port"].map(|name| last_value(&command, name));
        assert_eq!(values, ["*,-ttl", "true", "https://127.0.0.1:0", "0"]);

        let flags = [("max-pods", "7"), ("config", "/real.yaml"), ("root-dir", "/data"), ("lock-file", "/run/lock")];
        let flags: Vec<_> = Flag::all_in("", flags.map(|(name, value)| (name.into(), value.into())).into()).collect();
        let arguments = kubelet_arguments(&flags, Some("/new.yaml".as_ref()), "/scratch".as_ref());
        let values = ["max-pods", "config", "root-dir", "lock-file"].map(|name| last_value(&arguments, name));
        assert_eq!(values, ["7", "/new.yaml", "/scratch", "/dev/null/lock"]);
    }

    #[test]
    fn a_pod_that_would_not_start_as_under_the_kubelet_is_not_tried() {
        for (container, reason) in [
            (json!({"command": ["sh", "-c", "exec kube-scheduler"]}), "another program"),
            (json!({"args": ["kube-scheduler"]}), "another program"),
            (json!({"command": ["kube-scheduler"], "args": ["--v=$(LEVEL)"]}), "variable"),
        ] {
            assert!(pod_command(&pod(Component::Scheduler, container)).unwrap_err().contains(reason), "{reason}");
        }
        let mut with_init = pod(Component::Scheduler, json!({"command": ["kube-scheduler"]}));
        with_init.pod["spec"]["initContainers"] = json!([{"name": "write-config"}]);
        assert!(pod_command(&with_init).unwrap_err().contains("other containers"));
    }

    /// The lines are those of 1.34.0's binaries.
    #[test]
    fn only_the_intended_exit_counts_as_a_pass() {
        for (output, passes) in [
            ("panic: leaseDuration must be greater than renewDeadline", true),
            (
                r#"err="failed to run Kubelet: unable to acquire file lock on \"/dev/null/lock\": not a directory""#,
                true,
            ),
            (r#""command failed" err="\"nope\" is not in the list of known controllers""#, false),
            ("", false),
        ] {
            assert_eq!(has_passed(&Exit { succeeded: false, output: output.into() }), passes, "{output}");
        }
    }
}
