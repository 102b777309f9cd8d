//! Decides whether a stand-in API server can serve during a swap, and derives its manifest from the new one.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::facts::Known;
use crate::facts::stand_in::Room;
use crate::kubeadm::gate_dependencies;
use crate::kubeadm::manifest::Manifest;
use crate::kubeadm::quantity::millis;
use crate::kubeadm::soak::FIRST_MINOR;
use crate::model::Component;
use crate::model::json::JsonExt;

/// The memory that must be available beyond what the running API server uses.
const SPARE_BYTES: u64 = 256 << 20;
const IDENTITY: &str = "APIServerIdentity";

/// Returns the stand-in's Pod, or the reason why there can be none.
pub fn pod(old: &Manifest, new: &Manifest, room: Option<&Known<Room>>) -> Result<Value, String> {
    let flags = [emulation(old, new)?, audit_log(new)?, Some(without_identity(new))];
    require_redirectable(old, new)?;
    require_compatible(old, new)?;
    let room = room.ok_or("a capture does not say whether the node has room for one")?.as_ref()?;
    require_room(room)?;
    let port = room.free_port.ok_or("its ports are in use")?;
    // A socket on ::1 can be given connections of both families.
    let is_ipv6 = new.advertised().is_some_and(|address| address.is_ipv6());
    let loopback = if is_ipv6 { IpAddr::from(Ipv6Addr::LOCALHOST) } else { Ipv4Addr::LOCALHOST.into() };
    let own = [
        format!("--bind-address={loopback}"),
        format!("--secure-port={port}"),
        "--endpoint-reconciler-type=none".into(),
        "--shutdown-delay-duration=0s".into(),
        // /readyz repeats its last etcd check for half of this time. So while etcd restarts, a load balancer keeps
        // sending requests, which wait for etcd. There is no other server to send them to.
        "--etcd-healthcheck-timeout=20s".into(),
        "--etcd-readycheck-timeout=20s".into(),
    ];

    let (mut spec, mut container) = (new.pod["spec"].clone(), new.container().clone());
    // The last value of a flag counts, and feature gates add up.
    let list = if container["args"].is_array() { "args" } else { "command" };
    let added = own.into_iter().chain(flags.into_iter().flatten()).map(Value::from);
    container[list] = container.items(&format!("/{list}")).iter().cloned().chain(added).collect();
    // Go listens with Multipath TCP by default, and the kernel cannot redirect to such a socket.
    let debug = container.items("/env").iter().filter(|one| one["name"] == "GODEBUG").map(|one| one.text("/value"));
    let debug = json!({"name": "GODEBUG", "value": debug.chain(["multipathtcp=0"]).collect::<Vec<_>>().join(",")});
    let others = container.items("/env").iter().filter(|one| one["name"] != "GODEBUG");
    container["env"] = others.cloned().chain([debug]).collect();
    container["name"] = Component::StandIn.name().into();
    // Without a CPU request it would starve while the real server starts. A limit would imply a request.
    let cpu = millis(container.text("/resources/requests/cpu")).unwrap_or(0).min(room.free_cpu_millis);
    container["resources"] = json!({"requests": {"cpu": format!("{cpu}m")}});
    // The probes and ports are the real server's.
    for field in ["livenessProbe", "readinessProbe", "startupProbe", "ports", "lifecycle"] {
        container.drop_key("", field);
    }
    spec["containers"] = json!([container]);
    spec["terminationGracePeriodSeconds"] = 2.into();
    // It has none of kubeadm's labels, so that nothing takes it for another control plane.
    let metadata = json!({"name": Component::StandIn.name(), "namespace": "kube-system"});
    Ok(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

/// The flag that keeps the stand-in from taking the real server's identity Lease. From 1.35 the gates that need the
/// identity must be turned off with it.
fn without_identity(new: &Manifest) -> String {
    let dependents = new.version().map(|version| gate_dependencies::dependents(IDENTITY, &version)).unwrap_or_default();
    let gates: Vec<_> = [IDENTITY].into_iter().chain(dependents).map(|gate| format!("{gate}=false")).collect();
    format!("--feature-gates={}", gates.join(","))
}

fn require_redirectable(old: &Manifest, new: &Manifest) -> Result<(), String> {
    let is_bound = |pod: &Manifest| pod.flag("bind-address").is_some_and(|host| host != "0.0.0.0" && host != "::");
    let has_sidecars = |pod: &Manifest| {
        pod.pod.items("/spec/containers").len() > 1 || !pod.pod.items("/spec/initContainers").is_empty()
    };
    Err(match () {
        () if is_bound(old) || is_bound(new) => "the API server has a --bind-address, at which it also calls itself",
        () if old.listener() != new.listener() => "the API server's port changes",
        () if has_sidecars(old) || has_sidecars(new) => "the API server's pod has other containers, which stop with it",
        () => return Ok(()),
    }
    .into())
}

/// Both servers run at once, and the old one may be the one that stays. So they must store and sign alike.
fn require_compatible(old: &Manifest, new: &Manifest) -> Result<(), String> {
    let shared = ["encryption-provider-config", "etcd-servers", "etcd-prefix", "storage-", "service-account-"];
    if let Some(name) = shared.into_iter().find(|name| flags_named(old, name) != flags_named(new, name)) {
        return Err(format!("a flag that starts with --{name} changes, so the two servers could not run together"));
    }
    // The API server refuses these beside the stand-in's own APIServerIdentity=false.
    let conflicts = |(_, gates): &(String, String)| gates.contains(':') || gates.contains("StorageVersion");
    if flags_named(new, "feature-gates").iter().any(conflicts) {
        return Err("the API server has feature gates with a component's prefix, or that need its identity".into());
    }
    if let Some((flag, _)) = flags_named(new, "peer-").first() {
        return Err(format!("the API server has --{flag}, which needs its identity"));
    }
    Ok(())
}

fn flags_named(pod: &Manifest, start: &str) -> BTreeSet<(String, String)> {
    pod.flags().into_iter().filter(|(name, _)| name.starts_with(start)).collect()
}

fn require_room(room: &Room) -> Result<(), String> {
    let needed = room.api_server_bytes + SPARE_BYTES;
    if room.available_bytes < needed {
        let [needed, available] = [needed, room.available_bytes].map(HumanBytes);
        return Err(format!("it needs {needed} of memory, and {available} is available"));
    }
    if room.free_pods == 0 { Err("the node runs as many pods as it may".into()) } else { Ok(()) }
}

/// The flag that makes the stand-in store nothing that the old server could not read, if it needs one.
fn emulation(old: &Manifest, new: &Manifest) -> Result<Option<String>, String> {
    let minor_in = |pod: &Manifest, flag| pod.flag(flag)?.split('.').nth(1)?.parse::<u64>().ok();
    let served_minor = |pod: &Manifest| match pod.flag("emulated-version") {
        Some(_) => minor_in(pod, "emulated-version"),
        None => pod.version().map(|version| version.minor()),
    };
    let minors = served_minor(old).zip(served_minor(new));
    let (old_minor, new_minor): (u64, u64) = minors.ok_or("the API server's image tag is not a version")?;
    // Emulation supports no alpha gate or API, and refuses a gate that the old minor does not have.
    let gates = flags_named(new, "feature-gates");
    let turns_on = |(_, gates): &(String, String)| gates.split(',').any(|gate| !gate.ends_with("=false"));
    let has_own_features = new.flag("runtime-config").is_some()
        || gates.iter().any(turns_on)
        || !gates.is_subset(&flags_named(old, "feature-gates"));
    match () {
        () if new_minor <= old_minor => Ok(None),
        () if new_minor < FIRST_MINOR => Err(format!("1.{new_minor} cannot emulate 1.{old_minor}")),
        () if new.flag("emulated-version").is_some() => Err("the new API server has its own --emulated-version".into()),
        () if minor_in(new, "min-compatibility-version") > Some(old_minor) => {
            Err(format!("the API server's --min-compatibility-version keeps it from emulating 1.{old_minor}"))
        }
        () if has_own_features => {
            Err(format!("the API server has feature gates or APIs set that may not work as it emulates 1.{old_minor}"))
        }
        () => Ok(Some(format!("--emulated-version=1.{old_minor}"))),
    }
}

/// The flag that gives the stand-in its own audit log beside the real one, since two servers cannot rotate one file.
fn audit_log(new: &Manifest) -> Result<Option<String>, String> {
    let Some(log) = new.flag("audit-log-path").filter(|path| !["", "-"].contains(&path.as_str())) else {
        return Ok(None);
    };
    let name = Path::new(&log).file_name().unwrap_or_default().to_string_lossy();
    let own = Path::new(&log).with_file_name(format!("stand-in-{name}")).display().to_string();
    if new.host_path(&log).is_some() && new.host_path(&own).is_none() {
        return Err("the audit log is mounted as a single file, so the stand-in could keep none".into());
    }
    Ok(Some(format!("--audit-log-path={own}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOM: Room = Room {
        free_port: Some(6445),
        available_bytes: 1 << 30,
        api_server_bytes: 300 << 20,
        free_pods: 1,
        free_cpu_millis: 200,
    };

    fn server(tag: &str, flags: &[&str]) -> Manifest {
        let container = json!({
            "name": "kube-apiserver", "image": format!("r/a:{tag}"), "command": ([&["kube-apiserver"], flags].concat()),
            "resources": {"requests": {"cpu": "250m"}}, "env": [{"name": "GODEBUG", "value": "fips140=on"}],
            "volumeMounts": [{"name": "file", "mountPath": "/one.log"}, {"name": "folder", "mountPath": "/logs"}],
        });
        let volumes = ["file", "folder"].map(|name| json!({"name": name, "hostPath": {"path": "/host"}}));
        let spec = json!({"containers": [container], "volumes": volumes});
        Manifest::of(Component::ApiServer, json!({"metadata": {"labels": {"tier": "control-plane"}}, "spec": spec}))
    }

    fn stand_in(old: &Manifest, new: &Manifest) -> Result<Manifest, String> {
        pod(old, new, Some(&Ok(ROOM))).map(|pod| Manifest::of(Component::StandIn, pod))
    }

    #[test]
    fn it_listens_on_loopback_and_has_its_own_log_and_requests_only_cpu_that_is_free() {
        let new = server("v1.34.3", &["--secure-port=6443", "--audit-log-path=/logs/audit.log"]);
        let made = stand_in(&server("v1.33.4", &[]), &new).unwrap();
        assert_eq!((made.image(), made.listener()), ("r/a:v1.34.3", "127.0.0.1:6445".parse().ok()));
        assert_eq!(made.flag("audit-log-path").unwrap(), "/logs/stand-in-audit.log");
        assert_eq!(made.container()["env"], json!([{"name": "GODEBUG", "value": "fips140=on,multipathtcp=0"}]));
        assert!(made.pod["metadata"]["labels"].is_null());
        assert_eq!(made.container()["resources"], json!({"requests": {"cpu": "200m"}}));
    }

    #[test]
    fn it_serves_no_newer_minor_than_the_old_server() {
        let soaking = server("v1.34.3", &["--emulated-version=1.33"]);
        for (old, new, emulated) in [
            (server("v1.33.4", &[]), server("v1.34.3", &[]), Some("1.33")),
            (server("v1.33.4", &[]), soaking.clone(), Some("1.33")),
            (soaking, server("v1.34.3", &[]), Some("1.33")),
            (server("v1.30.1", &[]), server("v1.30.3", &["--feature-gates=A=true"]), None),
        ] {
            assert_eq!(stand_in(&old, &new).unwrap().flag("emulated-version").as_deref(), emulated);
        }
    }

    #[test]
    fn at_1_36_the_gate_that_needs_the_identity_is_turned_off_with_it() {
        let server = server("v1.36.3", &[]);
        let gates = stand_in(&server, &server).unwrap().flag("feature-gates").unwrap();
        assert!(
            gates.contains("APIServerIdentity=false") && gates.contains("UnknownVersionInteroperabilityProxy=false")
        );
    }

    #[test]
    fn where_it_cannot_be_used_the_reason_is_given() {
        let old = server("v1.33.4", &[]);
        for (flag, reason) in [
            ("--bind-address=10.0.0.1", "--bind-address"),
            ("--secure-port=443", "port changes"),
            ("--feature-gates=A=false,B=true", "feature gates"),
            ("--feature-gates=New=false", "feature gates"),
            ("--encryption-provider-config=/e", "--encryption-provider-config changes"),
            ("--etcd-prefix=/other", "--etcd-prefix changes"),
            ("--runtime-config=api/all=true", "APIs"),
            ("--audit-log-path=/one.log", "single file"),
            ("--peer-ca-file=/ca.crt", "--peer-ca-file"),
            ("--min-compatibility-version=1.34", "--min-compatibility-version"),
        ] {
            assert!(stand_in(&old, &server("v1.34.3", &[flag])).unwrap_err().contains(reason), "{flag}");
        }
        assert!(stand_in(&server("v1.30.3", &[]), &server("v1.31.0", &[])).unwrap_err().contains("cannot emulate"));
        let prefixed = server("v1.33.4", &["--feature-gates=kube:A=false"]);
        assert!(stand_in(&prefixed, &prefixed).unwrap_err().contains("prefix"));
        let mut with_sidecar = old.clone();
        with_sidecar.pod["spec"]["initContainers"] = json!([{"name": "kms"}]);
        assert!(stand_in(&old, &with_sidecar).unwrap_err().contains("other containers"));
        for (room, reason) in [
            (None, "capture"),
            (Some(Err("no BPF".into())), "no BPF"),
            (Some(Ok(Room { available_bytes: 555 << 20, ..ROOM })), "556.00 MiB"),
            (Some(Ok(Room { free_port: None, ..ROOM })), "ports"),
            (Some(Ok(Room { free_pods: 0, ..ROOM })), "pods"),
        ] {
            assert!(pod(&old, &old, room.as_ref()).unwrap_err().contains(reason), "{reason}");
        }
    }
}
