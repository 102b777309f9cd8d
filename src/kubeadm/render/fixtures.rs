//! Tests that rendering matches the output of real kubeadm, as recorded by `scripts/record-fixtures`.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Renderer, Site};
use crate::kubeadm::addons::{self, Addon};
use crate::kubeadm::cluster_config::ClusterConfig;
use crate::kubeadm::decode::Source;
use crate::kubeadm::patches::Patches;
use crate::kubeadm::release::{Change, Release, release};
use crate::kubeadm::{meaning, rbac};
use crate::model::json::JsonExt;
use crate::model::{Component, ObjectRef};
use crate::yaml;

pub const VERSIONS: [&str; 8] =
    ["v1.29.4", "v1.30.3", "v1.31.4", "v1.32.3", "v1.33.4", "v1.34.3", "v1.35.6", "v1.36.3"];

/// One test configuration, and the objects that one kubeadm version generated from it.
pub struct Fixture {
    pub name: String,
    pub release: Release,
    pub config: ClusterConfig,
    pub site: Site,
    pub patches: Patches,
    pub recorded: Vec<Value>,
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    entries.into_iter().flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/render")
}

fn command_of_old_etcd(pod: &mut Value) -> Option<&mut Value> {
    let is_old = ["etcd:3.4.", "etcd:3.5."].iter().any(|tag| pod.text("/spec/containers/0/image").contains(tag));
    pod.pointer_mut("/spec/containers/0/command").filter(|_| is_old)
}

impl Fixture {
    pub fn load(name: &str, version: &str) -> Option<Self> {
        let folder = root().join(name);
        let read = |file: &str| fs::read_to_string(folder.join(file)).ok();
        let release = release(version);
        let mut recorded = yaml::parse_all(&read(&format!("{version}.yaml"))?, name).unwrap();
        // From 1.36 kubeadm gives a pinned etcd 3.5 flags on which it exits. The last kubeadm that did not is right.
        if let Some(command) =
            recorded.iter_mut().find_map(command_of_old_etcd).filter(|_| release.version.minor() > 35)
        {
            let mut earlier = yaml::parse_all(&read("v1.35.6.yaml")?, name).unwrap();
            *command = earlier.iter_mut().find_map(command_of_old_etcd)?.take();
        }
        let config_text = read("v1beta4.yaml").filter(|_| release.has(Change::V1beta4)).or(read("v1beta3.yaml"))?;
        let source = Source { name, text: &config_text };
        let (config, unknown) = ClusterConfig::parse(&yaml::parse(&config_text, name).unwrap(), source).unwrap();
        assert!(unknown.is_empty(), "{name}");
        let host = yaml::parse(&read("host.yaml")?, name).unwrap();
        let existing: Vec<String> = serde_json::from_value(host["existingPaths"].clone()).unwrap();
        let variables = host["env"].as_object().unwrap().iter();
        let site = Site {
            node_name: host.text("/nodeName").into(),
            endpoint: (
                host.text("/advertiseAddress").parse::<std::net::IpAddr>().unwrap(),
                host["bindPort"].as_u64()? as u16,
            )
                .into(),
            has_ca_key: existing.iter().any(|path| path.ends_with("/ca.key")),
            ca_folders: existing.into_iter().collect(),
            proxy_variables: variables
                .filter(|(name, value)| name.to_lowercase().ends_with("_proxy") && *value != "")
                .map(|(name, value)| json!({"name": name, "value": value}))
                .collect(),
            startup_timeout: None,
        };
        let mut patches = Patches::default();
        for file in files_under(&folder.join("patches")) {
            patches.add(file.to_str()?, || Ok(fs::read_to_string(&file).unwrap())).unwrap();
        }
        Some(Self { name: format!("{name} {version}"), release, config, site, patches, recorded })
    }

    pub fn all(version: &str) -> Vec<Self> {
        let names = fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter_map(|name| Self::load(&name, version)).collect()
    }

    pub fn object(&self, wanted: &ObjectRef) -> Option<&Value> {
        self.recorded.iter().find(|object| ObjectRef::of(object) == *wanted)
    }

    pub fn pod(&self, component: Component) -> Option<&Value> {
        self.object(&ObjectRef::system("v1", "Pod", component.name()))
    }
}

#[track_caller]
fn assert_same_text(ours: &Value, kubeadms: &Value, name: &str) {
    let text = |value: &Value| {
        let mut value = value.clone();
        value.drop_nulls();
        value.sort_all_objects();
        yaml::to_string(&value)
    };
    let (ours, kubeadms) = (text(ours), text(kubeadms));
    assert!(ours == kubeadms, "{name}:\n{}", similar::TextDiff::from_lines(&kubeadms, &ours).unified_diff());
}

#[test]
fn manifests_equal_kubeadms() {
    for version in VERSIONS {
        let fixtures = Fixture::all(version);
        assert!(fixtures.len() >= 15, "{version}");
        for fixture in &fixtures {
            let Fixture { config, release, site, .. } = fixture;
            for component in Component::ALL {
                let Some(recorded) = fixture.pod(component) else {
                    assert!(component == Component::Etcd && config.etcd.external.is_some(), "{}", fixture.name);
                    continue;
                };
                let pod = fixture.patches.apply(component.name(), &Renderer { config, release, site }.pod(component));
                let (mut pod, mut recorded) = (pod.unwrap(), recorded.clone());
                // Releases without `SortedEnv` write the environment variables in a random order.
                for pod in [&mut pod, &mut recorded].into_iter().filter(|_| !release.has(Change::SortedEnv)) {
                    if let Some(Value::Array(variables)) = pod.pointer_mut("/spec/containers/0/env") {
                        variables.sort_by_key(|variable| variable.text("/name").to_owned());
                    }
                }
                assert_same_text(&pod, &recorded, &fixture.name);
            }
        }
    }
}

#[test]
fn add_ons_equal_kubeadms() {
    for fixture in VERSIONS.into_iter().flat_map(Fixture::all) {
        let Fixture { name, config, release, site, .. } = &fixture;
        for addon in Addon::ALL {
            let Some(recorded) = fixture.object(&addon.workload()) else { continue };
            let workload = addon.render(config, release, &site.proxy_variables);
            let patched = fixture.patches.apply(addon.patch_target(), &workload).unwrap();
            if !meaning::same(&patched, recorded) {
                assert_same_text(&meaning::tidy(&patched), &meaning::tidy(recorded), name);
            }
            for mut wanted in addon.rbac() {
                let recorded = fixture.object(&ObjectRef::of(&wanted)).unwrap();
                // The API server fills in a group's apiGroup.
                wanted.drop_key("/subjects/0", "apiGroup");
                assert_same_text(&wanted, recorded, name);
                assert_eq!(rbac::with_missing_grants(recorded, &wanted), *recorded);
            }
        }
        if let Some(recorded) = fixture.object(&Addon::CoreDns.config_map()) {
            assert_eq!(addons::corefile(config, release), recorded.text("/data/Corefile"), "{name}");
        }
    }
}

#[test]
fn a_pinned_etcd_3_5_gets_its_own_flags_from_a_kubeadm_that_knows_only_the_new_ones() {
    let (old, new) = (Fixture::load("stock", "v1.33.4").unwrap(), Fixture::load("stock", "v1.34.3").unwrap());
    let pods = [(Component::Etcd, new.pod(Component::Etcd).unwrap().clone())].into();
    let generated = crate::kubeadm::generated::Generated { pods, ..Default::default() };
    let (release, mut config) = (release("v1.37.0").with_generated(Some(generated.into())), new.config.clone());
    config.etcd.local.image_tag = "3.5.21-0".into();
    let flags = |pod: &Value| {
        std::collections::BTreeSet::from_iter(crate::kubeadm::manifest::container_flags(&pod["spec"]["containers"][0]))
    };
    let pod = Renderer { config: &config, release: &release, site: &new.site }.pod(Component::Etcd);
    assert_eq!(flags(&pod), flags(old.pod(Component::Etcd).unwrap()));
}
