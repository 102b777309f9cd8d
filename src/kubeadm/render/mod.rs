//! The static pods that kubeadm generates.

mod command;
#[cfg(test)]
pub mod fixtures;
mod volumes;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use serde_json::{Value, json};

pub use self::volumes::CA_FOLDERS;
use super::cluster_config::ClusterConfig;
use super::manifest::{ENDPOINT_ANNOTATION, ETCD_URLS_ANNOTATION, Manifest};
use super::release::{Change, Release};
use super::shape::flag_name;
use crate::model::Component;
use crate::model::json::JsonExt;

/// The node-specific inputs to rendering.
#[derive(Clone, Debug)]
pub struct Site {
    pub node_name: String,
    pub endpoint: SocketAddr,
    /// Those of [`CA_FOLDERS`] that exist.
    pub ca_folders: BTreeSet<String>,
    pub has_ca_key: bool,
    pub proxy_variables: Vec<Value>,
    /// How long a component may take to start, if not the default.
    pub startup_timeout: Option<Duration>,
}

#[derive(Clone, Copy)]
pub struct Renderer<'a> {
    pub config: &'a ClusterConfig,
    pub release: &'a Release,
    pub site: &'a Site,
}

struct ProbeTarget {
    host: String,
    port: u16,
    scheme: &'static str,
}

impl Renderer<'_> {
    pub fn pod(&self, component: Component) -> Value {
        match self.release.generated().and_then(|generated| generated.pods.get(&component)) {
            Some(pod) => {
                let mut pod = pod.clone();
                if component == Component::Etcd {
                    self.respell_etcd_flags(&mut pod);
                }
                self.with_proxy_variables(Manifest::of(component, pod))
            }
            None => self.pod_from_tables(component),
        }
    }

    /// Adds the node's proxy variables to a pod from kubeadm, which was run with none.
    fn with_proxy_variables(&self, mut manifest: Manifest) -> Value {
        let (variables, pointer) = (self.variables(manifest.component), manifest.container_pointer());
        if let Some(container) = manifest.pod.pointer_mut(&pointer).filter(|_| !variables.is_empty()) {
            let own = container.items("/env");
            let missing = variables.iter().filter(|variable| own.iter().all(|other| other["name"] != variable["name"]));
            let mut all: Vec<_> = missing.chain(own).cloned().collect();
            self.sort_variables(&mut all);
            container["env"] = all.into();
        }
        manifest.pod
    }

    fn sort_variables(&self, variables: &mut [Value]) {
        if self.release.has(Change::SortedEnv) {
            variables.sort_by(|a, b| a.text("/name").cmp(b.text("/name")));
        }
    }

    fn pod_from_tables(&self, component: Component) -> Value {
        let (volumes, mounts) = self.volumes(component);
        let mut container = json!({
            "name": component.name(),
            "image": self.config.image(component, self.release),
            "imagePullPolicy": "IfNotPresent",
            "command": self.command(component),
            "resources": {"requests": requests(component)},
            "volumeMounts": mounts,
        });
        let variables = self.variables(component);
        if !variables.is_empty() {
            container["env"] = variables.into();
        }
        self.add_probes(component, &mut container);
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": component.name(),
                "namespace": "kube-system",
                "labels": {"component": component.name(), "tier": "control-plane"},
            },
            "spec": {
                "containers": [container],
                "hostNetwork": true,
                "priority": 2_000_001_000,
                "priorityClassName": "system-node-critical",
                "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
                "volumes": volumes,
            },
            "status": {},
        });
        match component {
            Component::Etcd => pod["metadata"]["annotations"][ETCD_URLS_ANNOTATION] = self.url(2379).into(),
            Component::ApiServer | Component::StandIn => {
                pod["metadata"]["annotations"][ENDPOINT_ANNOTATION] = self.site.endpoint.to_string().into();
            }
            _ => {}
        }
        if !self.release.has(Change::NoCreationTimestamp) {
            pod["metadata"]["creationTimestamp"] = Value::Null;
        }
        pod
    }

    fn url(&self, port: u16) -> String {
        format!("https://{}", SocketAddr::new(self.site.endpoint.ip(), port))
    }

    /// Returns the loopback address in the same IP family as the node's address.
    fn loopback(&self, port: u16) -> SocketAddr {
        let address: IpAddr =
            if self.site.endpoint.is_ipv6() { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
        SocketAddr::new(address, port)
    }

    fn variables(&self, component: Component) -> Vec<Value> {
        let mut extras = self.config.extra_envs(component).to_vec();
        for variable in &mut extras {
            variable.mapping(&[]).retain(|_, value| *value != "");
            if let Some(reference) = variable.pointer_mut("/valueFrom/fieldRef") {
                reference.fill_from(&json!({"apiVersion": "v1"}));
            }
        }
        let proxies = self.site.proxy_variables.iter().filter(|_| component != Component::Etcd);
        let mut variables: Vec<Value> = Vec::new();
        for variable in proxies.chain(&extras) {
            variables.retain(|earlier| earlier["name"] != variable["name"]);
            variables.push(variable.clone());
        }
        self.sort_variables(&mut variables);
        variables
    }

    fn add_probes(&self, component: Component, container: &mut Value) {
        let has = |change| self.release.has(change);
        let (liveness, readiness, startup) = match component {
            Component::Etcd if has(Change::EtcdLivez) => ("/livez", Some("/readyz"), "/readyz"),
            Component::Etcd => ("/health?exclude=NOSPACE&serializable=true", None, "/health?serializable=false"),
            Component::ApiServer | Component::StandIn => ("/livez", Some("/readyz"), "/livez"),
            Component::Scheduler if has(Change::SchedulerLivez) => ("/livez", Some("/readyz"), "/livez"),
            Component::Scheduler | Component::ControllerManager => ("/healthz", None, "/healthz"),
        };
        let target = self.probe_target(component);
        let mut request = json!({"port": target.port, "scheme": target.scheme});
        if component == Component::Etcd || !matches!(target.host.as_str(), "0.0.0.0" | "::" | "") {
            request["host"] = target.host.into();
        }
        if has(Change::NamedProbePorts) {
            container["ports"] = json!([{"name": "probe-port", "containerPort": target.port, "protocol": "TCP"}]);
            request["port"] = "probe-port".into();
        }
        let probe = |path: &str, period: u64, failures: u64| {
            let mut probe = json!({"httpGet": request, "periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 15});
            probe["httpGet"]["path"] = path.into();
            probe
        };
        for (name, path, failures) in
            [("livenessProbe", liveness, 8), ("startupProbe", startup, self.startup_failures())]
        {
            container[name] = probe(path, 10, failures);
            container[name]["initialDelaySeconds"] = 10.into();
        }
        if let Some(path) = readiness {
            container["readinessProbe"] = probe(path, 1, 3);
        }
    }

    /// Returns the startup probe's `failureThreshold`: the startup timeout divided by the probe's period of 10 s.
    fn startup_failures(&self) -> u64 {
        let configured = super::go_duration(&self.config.api_server.timeout_for_control_plane);
        let configured = configured.filter(|_| self.release.has(Change::TimeoutForControlPlane));
        let timeout = self.site.startup_timeout.or(configured.map(|timeout| timeout.unsigned_abs()));
        timeout.map_or(240, |timeout| timeout.as_secs()).div_ceil(10).max(1)
    }

    fn probe_target(&self, component: Component) -> ProbeTarget {
        let bound = || self.config.extra_arg(component, "bind-address").unwrap_or("127.0.0.1").to_owned();
        let (host, port) = match component {
            Component::Etcd => return self.etcd_probe_target(),
            Component::ApiServer | Component::StandIn => {
                (self.site.endpoint.ip().to_string(), self.site.endpoint.port())
            }
            Component::ControllerManager => (bound(), 10257),
            Component::Scheduler => (bound(), 10259),
        };
        ProbeTarget { host, port, scheme: "HTTPS" }
    }

    fn etcd_probe_target(&self) -> ProbeTarget {
        let default = self.loopback(2381);
        let listed =
            self.config.extra_arg(Component::Etcd, "listen-metrics-urls").and_then(|urls| urls.split(',').next());
        let url = listed.and_then(|url| url.parse::<http::Uri>().ok()).unwrap_or_default();
        ProbeTarget {
            host: url.host().map_or(default.ip().to_string(), |host| host.trim_matches(['[', ']']).to_owned()),
            port: url.port_u16().unwrap_or(default.port()),
            scheme: if url.scheme_str() == Some("https") { "HTTPS" } else { "HTTP" },
        }
    }
}

/// Copies etcd's `--name`, `--data-dir` and `--initial-cluster*` flags and its data volume from the live manifest. They
/// are specific to this member, so the ClusterConfiguration must not change them.
pub fn keep_etcd_identity(pod: &mut Value, live: &Manifest) {
    let is_own = |name: &str| matches!(name, "name" | "data-dir") || name.starts_with("initial-cluster");
    let container = &mut pod["spec"]["containers"][0];
    let generated = container.items("/command").iter().map(|word| word.text("").to_owned());
    let mut words: Vec<_> = generated.filter(|word| !flag_name(word).is_some_and(|name| is_own(&name))).collect();
    for (name, value) in live.flags().into_iter().filter(|(name, _)| is_own(name)) {
        let place = words.iter().position(|word| flag_name(word).is_some_and(|other| other > name));
        words.insert(place.unwrap_or(words.len()), format!("--{name}={value}"));
    }
    container["command"] = words.into();
    let lists = [
        ("/spec/containers/0/volumeMounts", live.container().items("/volumeMounts")),
        ("/spec/volumes", live.pod.items("/spec/volumes")),
    ];
    for (pointer, live_items) in lists {
        let Some(Value::Array(items)) = pod.pointer_mut(pointer) else { continue };
        let Some(index) = items.iter().position(|item| item["name"] == "etcd-data") else { continue };
        items.splice(index..=index, live_items.iter().find(|item| item["name"] == "etcd-data").cloned());
    }
}

fn requests(component: Component) -> Value {
    match component {
        Component::Etcd => json!({"cpu": "100m", "memory": "100Mi"}),
        Component::ApiServer | Component::StandIn => json!({"cpu": "250m"}),
        Component::ControllerManager => json!({"cpu": "200m"}),
        Component::Scheduler => json!({"cpu": "100m"}),
    }
}
