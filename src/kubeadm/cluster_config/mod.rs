//! kubeadm's ClusterConfiguration, in v1beta3 and v1beta4.

mod document;

use std::collections::BTreeMap;

use jiff::SignedDuration;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::decode::{Source, UnknownField, decode};
use super::release::Release;
use crate::error::{Error, Result};
use crate::model::json::JsonExt;
use crate::model::{Component, Version};

pub const V1BETA3: &str = "kubeadm.k8s.io/v1beta3";
pub const V1BETA4: &str = "kubeadm.k8s.io/v1beta4";
pub const DEFAULT_REPOSITORY: &str = "registry.k8s.io";

/// The ClusterConfiguration with defaults applied. Fields with a leading underscore are accepted but not used.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ClusterConfig {
    pub kubernetes_version: String,
    pub cluster_name: String,
    pub control_plane_endpoint: String,
    pub certificates_dir: String,
    pub image_repository: String,
    pub feature_gates: BTreeMap<String, bool>,
    pub networking: Networking,
    pub dns: Dns,
    pub proxy: Proxy,
    pub etcd: Etcd,
    pub api_server: Extras,
    pub controller_manager: Extras,
    pub scheduler: Extras,
    pub encryption_algorithm: String,
    certificate_validity_period: String,
    _api_version: IgnoredAny,
    _kind: IgnoredAny,
    _ca_certificate_validity_period: IgnoredAny,
    /// The whole document as v1beta4, so that storing it again loses no field.
    #[serde(skip)]
    document: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Networking {
    pub service_subnet: String,
    pub pod_subnet: String,
    pub dns_domain: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Dns {
    pub image_repository: String,
    pub image_tag: String,
    pub disabled: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Proxy {
    pub disabled: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Etcd {
    /// Unused when `external` is set.
    pub local: LocalEtcd,
    pub external: Option<ExternalEtcd>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct LocalEtcd {
    pub image_repository: String,
    pub image_tag: String,
    pub data_dir: String,
    pub extra_args: Vec<Arg>,
    pub extra_envs: Vec<Value>,
    #[serde(rename = "serverCertSANs")]
    server_cert_sans: Vec<String>,
    #[serde(rename = "peerCertSANs")]
    peer_cert_sans: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ExternalEtcd {
    pub endpoints: Vec<String>,
    pub ca_file: String,
    pub cert_file: String,
    pub key_file: String,
    _http_endpoints: IgnoredAny,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Extras {
    pub extra_args: Vec<Arg>,
    pub extra_envs: Vec<Value>,
    pub extra_volumes: Vec<HostPathMount>,
    #[serde(rename = "certSANs")]
    cert_sans: Vec<String>,
    /// Exists only in v1beta3, and only under `apiServer`.
    pub timeout_for_control_plane: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Arg {
    pub name: String,
    #[serde(default)]
    pub value: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct HostPathMount {
    pub name: String,
    pub host_path: String,
    pub mount_path: String,
    #[serde(default)]
    pub read_only: bool,
    #[serde(default)]
    pub path_type: String,
}

impl ClusterConfig {
    pub fn parse(document: &Value, source: Source) -> Result<(Self, Vec<UnknownField>)> {
        let api_version = document.text("/apiVersion");
        if document["kind"] != "ClusterConfiguration" || ![V1BETA3, V1BETA4].contains(&api_version) {
            return Err(Error::invalid(format!(
                "{} is not a ClusterConfiguration of {V1BETA3} or {V1BETA4}",
                source.name
            ))
            .hint("correct its kind and apiVersion; `kubeadm config migrate` converts older forms"));
        }
        let document = document::with_defaults(document);
        let (mut config, unknown) = decode::<Self>(&document, source)?;
        config.document = document;
        config.validate().map_err(|fault| {
            Error::invalid(format!("{}: {fault}", source.name)).hint("correct that field and run the command again")
        })?;
        Ok((config, unknown))
    }

    fn validate(&self) -> Result<(), String> {
        let subnets = [("serviceSubnet", &self.networking.service_subnet), ("podSubnet", &self.networking.pod_subnet)];
        for (field, list) in subnets {
            if !list.is_empty() && list.split(',').any(|subnet| subnet.trim().parse::<ipnet::IpNet>().is_err()) {
                return Err(format!("networking.{field} is not a list of subnets"));
            }
        }
        if !self.certificates_dir.starts_with('/') {
            return Err("certificatesDir is not an absolute path".into());
        }
        if super::go_duration(&self.certificate_validity_period).is_none_or(|period| !period.is_positive()) {
            return Err("certificateValidityPeriod is not a duration such as 8760h".into());
        }
        if self.etcd.external.as_ref().is_some_and(|external| external.endpoints.is_empty()) {
            return Err("etcd.external has no endpoints".into());
        }
        for component in Component::ALL {
            if self.extra_args(component).iter().any(|arg| arg.name.is_empty()) {
                return Err(format!("an extraArgs entry of {component} has no name"));
            }
            if self.extra_envs(component).iter().any(|variable| variable.text("/name").is_empty()) {
                return Err(format!("an extraEnvs entry of {component} has no name"));
            }
        }
        Ok(())
    }

    pub fn extras(&self, component: Component) -> Option<&Extras> {
        match component {
            Component::Etcd => None,
            Component::ApiServer | Component::StandIn => Some(&self.api_server),
            Component::ControllerManager => Some(&self.controller_manager),
            Component::Scheduler => Some(&self.scheduler),
        }
    }

    pub fn extra_args(&self, component: Component) -> &[Arg] {
        self.extras(component).map_or(&self.etcd.local.extra_args, |extras| &extras.extra_args)
    }

    pub fn extra_args_mut(&mut self, component: Component) -> &mut Vec<Arg> {
        match component {
            Component::Etcd => &mut self.etcd.local.extra_args,
            Component::ApiServer | Component::StandIn => &mut self.api_server.extra_args,
            Component::ControllerManager => &mut self.controller_manager.extra_args,
            Component::Scheduler => &mut self.scheduler.extra_args,
        }
    }

    /// The last value given for this flag.
    pub fn extra_arg(&self, component: Component, name: &str) -> Option<&str> {
        self.extra_args(component).iter().rfind(|arg| arg.name == name).map(|arg| arg.value.as_str())
    }

    pub fn extra_envs(&self, component: Component) -> &[Value] {
        self.extras(component).map_or(&self.etcd.local.extra_envs, |extras| &extras.extra_envs)
    }

    /// The Subject Alternative Names that the configuration adds to the certificate of this name.
    pub fn alt_names(&self, certificate: &str) -> Vec<&str> {
        let endpoint = self.control_plane_endpoint.as_str();
        let host = match endpoint.rsplit_once(':') {
            Some((host, _)) if endpoint.parse::<std::net::IpAddr>().is_err() => host.trim_matches(['[', ']']),
            _ => endpoint,
        };
        let (names, host) = match certificate {
            "apiserver" => (&self.api_server.cert_sans, host),
            "etcd-server" => (&self.etcd.local.server_cert_sans, ""),
            "etcd-peer" => (&self.etcd.local.peer_cert_sans, ""),
            _ => return Vec::new(),
        };
        names.iter().map(String::as_str).chain([host]).filter(|name| !name.is_empty()).collect()
    }

    pub fn certificate_validity(&self) -> SignedDuration {
        super::go_duration(&self.certificate_validity_period).unwrap_or(SignedDuration::from_hours(8760))
    }

    pub fn image(&self, component: Component, release: &Release) -> String {
        let local = &self.etcd.local;
        match component {
            Component::Etcd => format!(
                "{}/etcd:{}",
                or(&local.image_repository, &self.image_repository),
                or(&local.image_tag, release.etcd_tag())
            ),
            _ => self.kubernetes_image(component.name(), &release.version),
        }
    }

    pub fn kubernetes_image(&self, name: &str, version: &Version) -> String {
        format!("{}/{name}:{}", self.image_repository, version.tag())
    }

    pub fn coredns_image(&self, release: &Release) -> String {
        let repository = or(&self.dns.image_repository, &self.image_repository);
        let folder = if repository == DEFAULT_REPOSITORY { "/coredns" } else { "" };
        format!("{repository}{folder}/coredns:{}", or(&self.dns.image_tag, release.coredns_tag()))
    }

    pub fn pause_image(&self, release: &Release) -> String {
        format!("{}/pause:{}", self.image_repository, release.pause_tag())
    }

    /// Returns a configuration without the user's settings, which keeps only `certificatesDir` and
    /// `timeoutForControlPlane`.
    ///
    /// Its rendering is the merge base for a manifest that has no record. If the manifest and the real configuration
    /// both differ from that base in one field, with different values, they conflict.
    pub fn without_customisations(&self) -> Self {
        Self {
            cluster_name: "kubernetes".into(),
            certificates_dir: self.certificates_dir.clone(),
            image_repository: DEFAULT_REPOSITORY.into(),
            api_server: Extras {
                timeout_for_control_plane: self.api_server.timeout_for_control_plane.clone(),
                ..Extras::default()
            },
            ..Self::default()
        }
    }

    /// Removes the etcd image tag that a rollback has stored, once a release has caught up with it. A tag that the
    /// operator has changed since is theirs.
    pub fn unpin_etcd(&mut self, pinned: &str, release: &Release) {
        let series = |tag| Some(Version::from_tag(tag)?.series());
        if self.etcd.local.image_tag == pinned && series(release.etcd_tag()) >= series(pinned) {
            self.etcd.local.image_tag.clear();
            self.document.drop_key("/etcd/local", "imageTag");
        }
    }

    /// Returns a normalised document for comparing two configurations. It ignores the Kubernetes version,
    /// `timeoutForControlPlane`, empty values and the order of `extraArgs`.
    pub fn comparable(&self) -> Value {
        document::comparable(&self.document)
    }

    /// Returns the document as this release's kubeadm stores it in the kubeadm-config ConfigMap.
    pub fn stored_form(&self, release: &Release) -> Value {
        document::for_release(self.document.clone(), release)
    }

    /// As [`Self::stored_form`], with the changes made since parsing to `extraArgs` and to etcd's image tag.
    pub fn edited_form(&self, release: &Release) -> Value {
        let mut document = self.document.clone();
        let mut sections = vec![
            (Component::ApiServer, &["apiServer"][..]),
            (Component::ControllerManager, &["controllerManager"]),
            (Component::Scheduler, &["scheduler"]),
        ];
        if self.etcd.external.is_none() {
            sections.push((Component::Etcd, &["etcd", "local"]));
            document.mapping(&["etcd", "local"]).insert("imageTag".into(), self.etcd.local.image_tag.clone().into());
        }
        for (component, section) in sections {
            let args = self.extra_args(component).iter().map(|arg| json!({"name": arg.name, "value": arg.value}));
            document.mapping(section).insert("extraArgs".into(), args.collect());
        }
        document::for_release(document, release)
    }
}

fn or<'a>(chosen: &'a str, default: &'a str) -> &'a str {
    if chosen.is_empty() { default } else { chosen }
}

#[cfg(test)]
pub fn config(fields: &str) -> ClusterConfig {
    let text = format!("apiVersion: {V1BETA4}\nkind: ClusterConfiguration\n{fields}");
    let source = Source { name: "test", text: &text };
    ClusterConfig::parse(&crate::yaml::parse(&text, "test").unwrap(), source).unwrap().0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubeadm::meaning;
    use crate::kubeadm::release::release;

    fn parse(version: &str, fields: &str) -> Result<(ClusterConfig, Vec<UnknownField>)> {
        let text = format!("apiVersion: {version}\nkind: ClusterConfiguration\n{fields}");
        ClusterConfig::parse(&crate::yaml::parse(&text, "f.yaml")?, Source { name: "f.yaml", text: &text })
    }

    #[test]
    fn the_two_api_versions_and_empty_values_compare_equal() {
        let old =
            "apiServer:\n  timeoutForControlPlane: 4m0s\n  extraArgs: {b: '2', a: '1'}\ndns: null\nfeatureGates: {}";
        let new = "apiServer:\n  extraArgs: [{name: b, value: '2'}, {name: a, value: '1'}]\n  certSANs: []\n\
                   kubernetesVersion: v1.34.3\ncertificateValidityPeriod: 8760h\nclusterName: ''\nproxy: {disabled: false}";
        assert!(meaning::same(&parse(V1BETA3, old).unwrap().0.comparable(), &config(new).comparable()));
        assert!(!meaning::same(&config("clusterName: other").comparable(), &config("").comparable()));
    }

    #[test]
    fn an_unknown_field_is_named_with_its_line_and_is_still_stored() {
        let (config, unknown) = parse(V1BETA4, "networking:\n  podSubnt: 10.0.0.0/8\nvendor: x").unwrap();
        let found: Vec<_> = unknown.iter().map(|field| (field.message.as_str(), field.misspelt)).collect();
        assert_eq!(
            found,
            [
                ("f.yaml, line 4: unknown field networking.podSubnt (did you mean podSubnet?)", true),
                ("f.yaml, line 5: unknown field vendor", false)
            ]
        );
        assert_eq!(config.stored_form(&release("1.34.3"))["vendor"], "x");
    }

    #[test]
    fn a_value_of_the_wrong_type_is_not_quoted() {
        let error = parse(V1BETA4, "apiServer:\n  extraArgs: s3cret").err().unwrap();
        assert_eq!(error.cause, "f.yaml, line 4: apiServer.extraArgs should be a list");
    }

    #[test]
    fn a_rollbacks_etcd_pin_goes_only_when_a_release_has_caught_up() {
        for (tag, version, left) in
            [("3.6.5-0", "1.33.4", "3.6.5-0"), ("3.6.5-0", "1.34.0", ""), ("3.6.9-0", "1.34.3", "3.6.9-0")]
        {
            let (mut config, release) =
                (config(&format!("etcd: {{local: {{imageTag: {tag}}}}}")), crate::kubeadm::release::release(version));
            config.unpin_etcd("3.6.5-0", &release);
            assert_eq!(
                [&config.etcd.local.image_tag, config.stored_form(&release).text("/etcd/local/imageTag")],
                [left; 2]
            );
        }
    }
}
