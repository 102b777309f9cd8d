//! CoreDNS and kube-proxy, as kubeadm generates them.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::cluster_config::ClusterConfig;
use super::release::{Change, Release};
use super::{patches, rbac};
use crate::model::json::JsonExt;
use crate::model::{Image, ObjectRef};
use crate::yaml;

const CONTAINER: &str = "/spec/template/spec/containers/0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addon {
    CoreDns,
    KubeProxy,
}

impl Addon {
    pub const ALL: [Self; 2] = [Self::CoreDns, Self::KubeProxy];

    /// The name of its workload, container and ConfigMap.
    pub fn name(self) -> &'static str {
        match self {
            Self::CoreDns => "coredns",
            Self::KubeProxy => "kube-proxy",
        }
    }

    pub fn phase(self) -> String {
        format!("addon/{}", self.name())
    }

    pub fn patch_target(self) -> &'static str {
        match self {
            Self::CoreDns => patches::COREDNS,
            Self::KubeProxy => patches::KUBE_PROXY,
        }
    }

    pub fn workload(self) -> ObjectRef {
        ObjectRef::system("apps/v1", if self == Self::CoreDns { "Deployment" } else { "DaemonSet" }, self.name())
    }

    pub fn config_map(self) -> ObjectRef {
        ObjectRef::config_map(self.name())
    }

    pub fn disabled(self, config: &ClusterConfig) -> bool {
        match self {
            Self::CoreDns => config.dns.disabled,
            Self::KubeProxy => config.proxy.disabled,
        }
    }

    pub fn rbac(self) -> Vec<Value> {
        match self {
            Self::CoreDns => rbac::coredns(),
            Self::KubeProxy => rbac::kube_proxy(),
        }
    }

    /// Returns the add-on's own container in a workload, ignoring sidecars.
    pub fn container(self, workload: &Value) -> &Value {
        let containers = workload.items("/spec/template/spec/containers");
        containers.iter().find(|container| container["name"] == self.name()).unwrap_or(&Value::Null)
    }

    pub fn render(self, config: &ClusterConfig, release: &Release, proxy_variables: &[Value]) -> Value {
        static TEMPLATES: LazyLock<[Value; 2]> = LazyLock::new(|| {
            [include_str!("templates/coredns.yaml"), include_str!("templates/kube-proxy.yaml")].map(yaml::template)
        });
        let generated = release.generated().and_then(|generated| generated.object(&self.workload()));
        let mut workload = generated.unwrap_or(&TEMPLATES[self as usize]).clone();
        let Some(container) = workload.pointer_mut(CONTAINER).filter(|found| found.is_object()) else {
            return workload;
        };
        let mut extend =
            |list: &str, more: &[Value]| container[list] = [container[list].items(""), more].concat().into();
        match self {
            Self::KubeProxy if generated.is_some() => extend("env", proxy_variables),
            // The tag may have been pinned to the running one since kubeadm was asked.
            Self::CoreDns if generated.is_some() => {
                let repository = Image::parse(container.text("/image")).repository;
                container["image"] =
                    format!("{repository}{}", Image::parse(&config.coredns_image(release)).suffix).into();
            }
            Self::KubeProxy => {
                extend("env", proxy_variables);
                container["image"] = config.kubernetes_image("kube-proxy", &release.version).into();
            }
            Self::CoreDns => {
                if release.has(Change::NamedProbePorts) {
                    let port = |name, number| json!({"name": name, "containerPort": number, "protocol": "TCP"});
                    extend("ports", &[port("liveness-probe", 8080), port("readiness-probe", 8181)]);
                    container["livenessProbe"]["httpGet"]["port"] = "liveness-probe".into();
                    container["readinessProbe"]["httpGet"]["port"] = "readiness-probe".into();
                }
                container["image"] = config.coredns_image(release).into();
            }
        }
        workload
    }
}

/// Returns the defaults that the API server fills in, as (the parent's JSON pointer, key, value).
fn server_defaults(workload: &Value) -> [(&'static str, &'static str, Value); 4] {
    [
        ("/spec/template/spec", "serviceAccount", workload.text("/spec/template/spec/serviceAccountName").into()),
        ("/spec/strategy/rollingUpdate", "maxSurge", json!("25%")),
        ("/spec/updateStrategy/rollingUpdate", "maxSurge", json!(0)),
        ("/spec/updateStrategy/rollingUpdate", "maxUnavailable", json!(1)),
    ]
}

/// Returns the part of a workload that a user would write, without server defaults or metadata other than name,
/// namespace and labels. The workload's annotations are dropped because its controller sets most of them.
pub fn authored_fields(workload: &Value) -> Value {
    let mut authored = workload.clone();
    authored.mapping(&["metadata"]).retain(|key, _| matches!(key.as_str(), "name" | "namespace" | "labels"));
    for (parent, key, default) in server_defaults(workload) {
        if workload.pointer(&format!("{parent}/{key}")) == Some(&default) {
            authored.drop_key(parent, key);
        }
    }
    super::meaning::tidy(&authored)
}

/// The inverse of [`authored`]: adds the live workload's metadata and server defaults to a new authored part.
pub fn with_authored_fields(live: &Value, authored: &Value) -> Value {
    let mut workload = authored.clone();
    for (parent, key, default) in server_defaults(authored) {
        if live.pointer(&format!("{parent}/{key}")) == Some(&default) {
            let keys: Vec<_> = parent.split('/').skip(1).collect();
            workload.mapping(&keys).entry(key).or_insert(default);
        }
    }
    for (key, value) in live["metadata"].as_object().into_iter().flatten().filter(|(key, _)| *key != "labels") {
        workload["metadata"][key].fill_from(value);
    }
    workload
}

/// Copies the replica count and the `kubectl rollout restart` annotation from the live workload. These do not count as
/// local edits, so even `--reset-local-edits` keeps them.
pub fn keep_scale(workload: &mut Value, live: &Value) {
    const RESTARTED: &str = "kubectl.kubernetes.io/restartedAt";
    if let Some(replicas) = live["spec"].get("replicas") {
        workload["spec"]["replicas"] = replicas.clone();
    }
    if let Some(time) = live["spec"]["template"]["metadata"]["annotations"].get(RESTARTED) {
        workload["spec"]["template"]["metadata"]["annotations"][RESTARTED] = time.clone();
    }
}

/// Returns the tool that manages this object, if its metadata names one. Such a tool would undo an upgrade's changes.
pub fn manager(object: &Value) -> Option<String> {
    const MARKS: [(&str, &str); 7] = [
        ("meta.helm.sh/release-name", "Helm"),
        ("argocd.argoproj.io/tracking-id", "Argo CD"),
        ("argocd.argoproj.io/instance", "Argo CD"),
        ("kustomize.toolkit.fluxcd.io/name", "Flux"),
        ("helm.toolkit.fluxcd.io/name", "Flux"),
        ("kapp.k14s.io/app", "kapp"),
        ("objectset.rio.cattle.io/hash", "Rancher"),
    ];
    let metadata = &object["metadata"];
    let mark = |key: &str| metadata["labels"][key].as_str().or(metadata["annotations"][key].as_str());
    let controller = metadata.items("/ownerReferences").iter().find(|owner| owner["controller"] == true);
    let named = mark("app.kubernetes.io/managed-by").filter(|tool| !["", "kubeadm", "kubewinch"].contains(tool));
    let marked = MARKS.into_iter().find(|(key, _)| mark(key).is_some()).map(|(_, tool)| tool);
    let controller = controller.map(|owner| format!("{} {}", owner.text("/kind"), owner.text("/name")));
    marked.or(named).map(str::to_owned).or(controller)
}

/// A pod like those that the workload's controller creates after this change. `None` if it replaces no pod.
pub fn new_pod(before: &Value, after: &Value) -> Option<Value> {
    let template = after.pointer("/spec/template").filter(|new| **new != before["spec"]["template"])?;
    let name = after.text("/metadata/name");
    // Some policies refuse a pod that has no controller. Admission does not look the owner up.
    let kind = if after["kind"] == "DaemonSet" { "DaemonSet" } else { "ReplicaSet" };
    let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "dry-run", "controller": true});
    let (labels, annotations) = (&template["metadata"]["labels"], &template["metadata"]["annotations"]);
    let metadata = json!({"labels": labels, "annotations": annotations, "ownerReferences": [owner]});
    let pod = ObjectRef::new("v1", "Pod", after.text("/metadata/namespace"), &format!("{name}-dry-run"));
    Some(pod.with(json!({"metadata": metadata, "spec": template["spec"]})))
}

pub fn set_image(rendered: &mut Value, image: &str) {
    if let Some(container) = rendered.pointer_mut(CONTAINER) {
        container["image"] = image.into();
    }
}

pub fn corefile(config: &ClusterConfig, release: &Release) -> String {
    let generated = release.generated().and_then(|generated| generated.object(&Addon::CoreDns.config_map()));
    if let Some(config_map) = generated {
        return config_map.text("/data/Corefile").to_owned();
    }
    let domain = &config.networking.dns_domain;
    let block = |head: &str, options: &[&str]| {
        let body: String = options.iter().map(|option| format!("       {option}\n")).collect();
        if options.is_empty() { format!("    {head}\n") } else { format!("    {head} {{\n{body}    }}\n") }
    };
    let uncached = [format!("disable success {domain}"), format!("disable denial {domain}")];
    let uncached = uncached.each_ref().map(String::as_str);
    let reverse = "in-addr.arpa ip6.arpa";
    let plugins = [
        block("errors", &[]),
        block("health", &["lameduck 5s"]),
        block("ready", &[]),
        block(
            &format!("kubernetes {domain} {reverse}"),
            &["pods insecure", &format!("fallthrough {reverse}"), "ttl 30"],
        ),
        block("prometheus :9153", &[]),
        block("forward . /etc/resolv.conf", &["max_concurrent 1000"]),
        block("cache 30", if release.has(Change::CorednsCacheExclusions) { &uncached } else { &[] }),
        block("loop", &[]),
        block("reload", &[]),
        block("loadbalance", &[]),
    ];
    format!(".:53 {{\n{}}}\n", plugins.concat())
}

/// Whether this is the default Corefile of any known kubeadm release. A customised Corefile is never changed.
pub fn is_stock_corefile(text: &str, config: &ClusterConfig) -> bool {
    Release::all().any(|release| same_words(&corefile(config, &release), text))
}

/// Whether two texts are equal apart from whitespace.
pub fn same_words(a: &str, b: &str) -> bool {
    a.split_whitespace().eq(b.split_whitespace())
}

/// kube-proxy's configuration with the defaults that this release would add to it.
pub fn kube_proxy_config(stored: &Value, config: &ClusterConfig, release: &Release) -> Value {
    let mut document = stored.clone();
    if let Some(defaulted) = release.generated().and_then(|generated| generated.document("kube-proxy", "config.conf")) {
        json_patch::merge(&mut document, &defaulted);
        return document;
    }
    if release.has(Change::TextLogOptions) {
        document.fill_from(&json!({"logging": {"options": {"text": {"infoBufferSize": "0"}}}}));
    }
    if release.has(Change::ExplicitProxyMode) {
        document.fill_from(&json!({"mode": "iptables"}));
    }
    if !config.networking.pod_subnet.is_empty() {
        document.fill_from(&json!({"clusterCIDR": config.networking.pod_subnet}));
    }
    document
}

#[cfg(test)]
#[test]
fn fuzz_a_corefile_counts_as_stock_only_if_nothing_but_whitespace_differs() {
    let (config, releases) = (super::cluster_config::config(""), Release::all().collect::<Vec<_>>());
    let stock = [&releases[0], &releases[releases.len() - 1]].map(|release| corefile(&config, release));
    let squeezed = |text: &str| text.replace(char::is_whitespace, "");
    crate::fuzz::texts(&[&stock[0], &stock[1]], |text| {
        assert!(!is_stock_corefile(text, &config) || stock.iter().any(|known| squeezed(known) == squeezed(text)));
    });
}
