//! The components' command lines.

use std::path::Path;

use serde_json::Value;

use super::Renderer;
use crate::kubeadm::cluster_config::Arg;
use crate::kubeadm::release::Change;
use crate::model::{Component, Image, paths};

/// The flags that kubeadm gives etcd up to 3.5, each with the one that replaces it in 3.6.
const RENAMED_ETCD_FLAGS: [[(&str, &str); 2]; 2] = [
    [("experimental-initial-corrupt-check", "true"), ("feature-gates", "InitialCorruptCheck=true")],
    [("experimental-watch-progress-notify-interval", "5s"), ("watch-progress-notify-interval", "5s")],
];

#[derive(Default)]
struct Flags(Vec<Arg>);

impl Flags {
    fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.0.push(Arg { name: name.to_owned(), value: value.to_string() });
        self
    }

    fn kubeconfig(&mut self, file: &str) -> &mut Self {
        for name in ["kubeconfig", "authentication-kubeconfig", "authorization-kubeconfig"] {
            self.set(name, format!("{}/{file}", paths::KUBERNETES));
        }
        self.set("bind-address", "127.0.0.1").set("leader-elect", true)
    }
}

impl Renderer<'_> {
    /// Returns the component's command line. An `extraArgs` entry replaces every default flag of the same name.
    pub(super) fn command(&self, component: Component) -> Vec<String> {
        let mut defaults = Flags::default();
        match component {
            Component::Etcd => self.etcd_flags(&mut defaults),
            Component::ApiServer | Component::StandIn => self.api_server_flags(&mut defaults),
            Component::ControllerManager => self.controller_manager_flags(&mut defaults),
            Component::Scheduler => _ = defaults.kubeconfig("scheduler.conf"),
        }
        let extras = self.config.extra_args(component);
        let mut flags = defaults.0;
        flags.retain(|flag| !extras.iter().any(|extra| extra.name == flag.name));
        flags.sort();
        flags.extend_from_slice(extras);
        if !self.release.has(Change::ExtraArgsLast) {
            flags.sort();
        }
        let flags = flags.iter().map(|flag| format!("--{}={}", flag.name, flag.value));
        std::iter::once(component.name().to_owned()).chain(flags).collect()
    }

    pub(super) fn pki(&self, file: &str) -> String {
        Path::new(&self.config.certificates_dir).join(file).display().to_string()
    }

    fn etcd_flags(&self, flags: &mut Flags) {
        let name = &self.site.node_name;
        flags
            .set("name", name)
            .set("data-dir", &self.config.etcd.local.data_dir)
            .set("advertise-client-urls", self.url(2379))
            .set("listen-client-urls", format!("https://{},{}", self.loopback(2379), self.url(2379)))
            .set("listen-metrics-urls", format!("http://{}", self.loopback(2381)))
            .set("listen-peer-urls", self.url(2380))
            .set("initial-advertise-peer-urls", self.url(2380))
            .set("initial-cluster", format!("{name}={}", self.url(2380)))
            .set("snapshot-count", 10000);
        for (prefix, pair) in [("", "server"), ("peer-", "peer")] {
            flags
                .set(&format!("{prefix}cert-file"), self.pki(&format!("etcd/{pair}.crt")))
                .set(&format!("{prefix}key-file"), self.pki(&format!("etcd/{pair}.key")))
                .set(&format!("{prefix}trusted-ca-file"), self.pki("etcd/ca.crt"))
                .set(&format!("{prefix}client-cert-auth"), true);
        }
        let takes_gates = self.etcd_needs_feature_gates().unwrap_or(self.release.has(Change::EtcdFeatureGates));
        for (name, value) in RENAMED_ETCD_FLAGS.map(|[old, new]| if takes_gates { new } else { old }) {
            flags.set(name, value);
        }
    }

    /// Respells the flags in a pod from kubeadm that the pinned etcd would reject. From 1.36 kubeadm no longer does so.
    pub(super) fn respell_etcd_flags(&self, pod: &mut Value) {
        let Some(needs_gates) = self.etcd_needs_feature_gates() else { return };
        let Some(Value::Array(words)) = pod.pointer_mut("/spec/containers/0/command") else { return };
        for [old, new] in RENAMED_ETCD_FLAGS {
            let (from, to) = if needs_gates { (old, new) } else { (new, old) };
            let is_extra_arg = |name| self.config.extra_arg(Component::Etcd, name).is_some();
            let stock = words.iter().position(|word| *word == format!("--{}={}", from.0, from.1));
            match stock.filter(|_| !is_extra_arg(from.0)) {
                Some(index) if is_extra_arg(to.0) => _ = words.remove(index),
                Some(index) => words[index] = format!("--{}={}", to.0, to.1).into(),
                None => {}
            }
        }
    }

    /// Whether etcd needs `--feature-gates` instead of the `--experimental-*` flags. 3.5 accepts only the experimental
    /// flags, and 3.7 only the new ones. It is `None` for 3.6, which accepts both, and for an unknown version.
    fn etcd_needs_feature_gates(&self) -> Option<bool> {
        let series = Image::parse(&self.config.image(Component::Etcd, self.release)).version()?.series();
        (series != (3, 6)).then_some(series > (3, 6))
    }

    fn api_server_flags(&self, flags: &mut Flags) {
        let networking = &self.config.networking;
        flags
            .set("advertise-address", self.site.endpoint.ip())
            .set("secure-port", self.site.endpoint.port())
            .set("allow-privileged", true)
            .set("enable-admission-plugins", "NodeRestriction")
            .set("enable-bootstrap-token-auth", true)
            .set("kubelet-preferred-address-types", "InternalIP,ExternalIP,Hostname")
            .set("requestheader-allowed-names", "front-proxy-client")
            .set("requestheader-extra-headers-prefix", "X-Remote-Extra-")
            .set("requestheader-group-headers", "X-Remote-Group")
            .set("requestheader-username-headers", "X-Remote-User")
            .set("service-account-issuer", format!("https://kubernetes.default.svc.{}", networking.dns_domain))
            .set("service-cluster-ip-range", &networking.service_subnet);
        for (name, file) in [
            ("client-ca-file", "ca.crt"),
            ("kubelet-client-certificate", "apiserver-kubelet-client.crt"),
            ("kubelet-client-key", "apiserver-kubelet-client.key"),
            ("proxy-client-cert-file", "front-proxy-client.crt"),
            ("proxy-client-key-file", "front-proxy-client.key"),
            ("requestheader-client-ca-file", "front-proxy-ca.crt"),
            ("service-account-key-file", "sa.pub"),
            ("service-account-signing-key-file", "sa.key"),
            ("tls-cert-file", "apiserver.crt"),
            ("tls-private-key-file", "apiserver.key"),
        ] {
            flags.set(name, self.pki(file));
        }
        let has_file = self.config.extra_arg(Component::ApiServer, "authorization-config").is_some();
        if !has_file || !self.release.has(Change::AuthorizationConfigAlone) {
            flags.set("authorization-mode", "Node,RBAC");
        }
        self.etcd_client_flags(flags);
    }

    fn etcd_client_flags(&self, flags: &mut Flags) {
        let Some(external) = &self.config.etcd.external else {
            let advertised = self.config.extra_arg(Component::Etcd, "advertise-client-urls");
            flags
                .set("etcd-servers", advertised.map_or(format!("https://{}", self.loopback(2379)), str::to_owned))
                .set("etcd-cafile", self.pki("etcd/ca.crt"))
                .set("etcd-certfile", self.pki("apiserver-etcd-client.crt"))
                .set("etcd-keyfile", self.pki("apiserver-etcd-client.key"));
            return;
        };
        flags.set("etcd-servers", external.endpoints.join(","));
        if !external.ca_file.is_empty() {
            flags.set("etcd-cafile", &external.ca_file);
        }
        if !external.cert_file.is_empty() && !external.key_file.is_empty() {
            flags.set("etcd-certfile", &external.cert_file).set("etcd-keyfile", &external.key_file);
        }
    }

    fn controller_manager_flags(&self, flags: &mut Flags) {
        let signing = |file| if self.site.has_ca_key { self.pki(file) } else { String::new() };
        flags
            .kubeconfig("controller-manager.conf")
            .set("client-ca-file", self.pki("ca.crt"))
            .set("cluster-name", &self.config.cluster_name)
            .set("cluster-signing-cert-file", signing("ca.crt"))
            .set("cluster-signing-key-file", signing("ca.key"))
            .set("controllers", "*,bootstrapsigner,tokencleaner")
            .set("requestheader-client-ca-file", self.pki("front-proxy-ca.crt"))
            .set("root-ca-file", self.pki("ca.crt"))
            .set("service-account-private-key-file", self.pki("sa.key"))
            .set("use-service-account-credentials", true);
        let networking = &self.config.networking;
        if !networking.pod_subnet.is_empty() {
            flags
                .set("allocate-node-cidrs", true)
                .set("cluster-cidr", &networking.pod_subnet)
                .set("service-cluster-ip-range", &networking.service_subnet);
        }
    }
}
