//! The ClusterConfiguration as a document: its defaults, and the conversions between v1beta3 and v1beta4.

use serde_json::{Value, json};

use super::{DEFAULT_REPOSITORY, V1BETA3, V1BETA4};
use crate::kubeadm::meaning;
use crate::kubeadm::release::{Change, Release};
use crate::model::json::JsonExt;
use crate::model::paths;

const EXTRA_ARGS: [&str; 4] =
    ["/apiServer/extraArgs", "/controllerManager/extraArgs", "/scheduler/extraArgs", "/etcd/local/extraArgs"];

/// Converts a document of either version to v1beta4, and fills in kubeadm's defaults.
pub fn with_defaults(document: &Value) -> Value {
    let mut document = document.clone();
    document.drop_nulls();
    if document["apiVersion"] == V1BETA3 {
        list_extra_args(&mut document);
    }
    fill_defaults(&mut document);
    document
}

pub fn comparable(document: &Value) -> Value {
    let mut document = document.clone();
    document.drop_key("", "kubernetesVersion");
    document.drop_key("/apiServer", "timeoutForControlPlane");
    // Up to 1.29 kubeadm stored this default as if the user had given it.
    if let Some(Value::Array(args)) = document.pointer_mut(EXTRA_ARGS[0]) {
        args.retain(|arg| *arg != json!({"name": "authorization-mode", "value": "Node,RBAC"}));
    }
    for pointer in EXTRA_ARGS {
        if let Some(Value::Array(args)) = document.pointer_mut(pointer) {
            args.sort_by(|a, b| a.text("/name").cmp(b.text("/name")));
        }
    }
    let mut document = meaning::tidy(&document);
    document.sort_all_objects();
    document
}

/// Converts a v1beta4 document to the version that this release stores.
pub fn for_release(mut document: Value, release: &Release) -> Value {
    document["kubernetesVersion"] = release.version.to_string().into();
    if release.has(Change::V1beta4) {
        document.drop_key("/apiServer", "timeoutForControlPlane");
    } else {
        to_v1beta3(&mut document);
    }
    document.sort_all_objects();
    document
}

/// Converts each `extraArgs` from v1beta3's map to v1beta4's list.
fn list_extra_args(document: &mut Value) {
    for pointer in EXTRA_ARGS {
        if let Some(args) = document.pointer_mut(pointer)
            && let Value::Object(map) = args
        {
            map.sort_keys();
            *args = map.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        }
    }
}

fn to_v1beta3(document: &mut Value) {
    document["apiVersion"] = V1BETA3.into();
    for key in ["proxy", "encryptionAlgorithm", "certificateValidityPeriod", "caCertificateValidityPeriod"] {
        document.drop_key("", key);
    }
    document.fill_from(&json!({"apiServer": {"timeoutForControlPlane": "4m0s"}}));
    for pointer in EXTRA_ARGS {
        if let Some(args) = document.pointer_mut(pointer) {
            *args = args.items("").iter().map(|arg| (arg.text("/name"), arg.text("/value"))).collect();
        }
    }
}

fn fill_defaults(document: &mut Value) {
    let algorithm = if document["featureGates"]["PublicKeysECDSA"] == true { "ECDSA-P256" } else { "RSA-2048" };
    document["apiVersion"] = V1BETA4.into();
    document.fill_from(&json!({
        "apiServer": {}, "controllerManager": {}, "scheduler": {}, "dns": {}, "proxy": {},
        "caCertificateValidityPeriod": "87600h0m0s",
        "certificateValidityPeriod": "8760h0m0s",
        "certificatesDir": paths::PKI,
        "clusterName": "kubernetes",
        "encryptionAlgorithm": algorithm,
        "imageRepository": DEFAULT_REPOSITORY,
        "networking": {"dnsDomain": "cluster.local", "serviceSubnet": "10.96.0.0/12"},
    }));
    if document["etcd"]["external"].is_null() {
        document.fill_from(&json!({"etcd": {"local": {"dataDir": "/var/lib/etcd"}}}));
    }
    if let Some(Value::Array(names)) = document.pointer_mut("/apiServer/certSANs") {
        for name in names {
            if let Value::String(name) = name {
                name.make_ascii_lowercase();
            }
        }
    }
}
