//! Secrets never reach the output, whichever input they are in.

use std::fs;
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::{add_flag, edit_container, edit_yaml, edited, kubewinch, patches, store_arg, transcript};

const MARK: &str = "PLANTED";

fn plant_secrets(facts: &mut Value) {
    store_arg(facts, "/apiServer", "oidc-client-secret", "two PLANTED-1");
    store_arg(facts, "/controllerManager", "master", "https://admin:PLANTED-2@10.77.0.1:6443");
    add_flag(facts, "kube-scheduler", "--my-token=PLANTED-3");
    edit_container(facts, "etcd", |etcd| etcd["env"] = json!([{"name": "ETCD_PASSWORD", "value": "PLANTED-4"}]));
    edit_container(facts, "kube-apiserver", |server| {
        server["env"] = json!([{"name": "HTTPS_PROXY", "value": "http://user:PLANTED-5@proxy.example:3128"}]);
    });
    let files = &mut facts["node"]["files"];
    edit_yaml(&mut files["/var/lib/kubelet/config.yaml"], |config| {
        config["staticPodURLHeader"] = json!({"Authorization": ["Bearer PLANTED-6"]});
    });
    files["/etc/default/kubelet"] = "AWS_SECRET_ACCESS_KEY=PLANTED-7\nKUBELET_EXTRA_ARGS=--token=PLANTED-8\n".into();
    let proxy = &mut facts["objects"]["/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy"];
    proxy["spec"]["template"]["spec"]["containers"][0]["env"] = json!([{"name": "API_KEY", "value": "PLANTED-9"}]);
}

#[test]
fn no_preview_shows_a_secret_from_the_node_the_cluster_or_a_patch() {
    let capture = edited(plant_secrets);
    let folder = patches(
        "kube-controller-manager+json.json",
        &json!([
            {"op": "add", "path": "/spec/containers/0/command/-", "value": "--password=first PLANTED-10"},
            {"op": "add", "path": "/spec/containers/0/env", "value": [{"name": "KEY", "value": "PLANTED-11"}]},
        ]),
    );
    for command in [
        "plan v1.34.3",
        "plan v1.34.3 -o json",
        "plan v1.34.3 -o yaml --print-config",
        "diff v1.34.3 -c 1000",
        "diff v1.34.3 -c 1000 -o json",
        "apply v1.34.3 --dry-run",
        "apply v1.34.3 --dry-run --ignore-preflight-errors=all --print-config --v=5",
    ] {
        let said = transcript(&format!("upgrade {command} --patches {}", folder.path().display()), capture.path());
        assert!(said.contains("v1.34.3") || said.contains("blocker"), "{command}: {said}");
        assert!(!said.contains(MARK), "{command}: {said}");
    }
}

#[test]
fn an_error_about_a_file_does_not_quote_its_secret() {
    let folder = patches("etcd+json.json", &json!([{"op": "test", "path": "/kind", "value": "token=PLANTED-1"}]));
    let config = folder.path().join("config.txt");
    fs::write(&config, "apiVersion: kubeadm.k8s.io/v1beta4\nkind: UpgradeConfiguration\ntoken: [PLANTED-2").unwrap();
    for flag in [format!("--patches {}", folder.path().display()), format!("--config {}", config.display())] {
        let said = transcript(&format!("upgrade diff v1.34.3 {flag}"), crate::CAPTURE.as_ref());
        assert!(said.starts_with("status: 3") && !said.contains(MARK), "{said}");
    }
}

#[test]
fn an_error_about_a_kubeconfig_does_not_quote_its_secret() {
    // The listener is closed again at once, so the port refuses connections.
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let plugin = |script: &str| json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}});
    for user in [
        plugin(r#"echo '{"status": {"token": "PLANTED-1"}}'; exit 1"#),
        plugin("echo PLANTED-2"),
        json!({"token": "PLANTED-3"}),
        json!({"token": ["PLANTED-4"]}),
        json!({"client-key-data": "PLANTED-5", "client-certificate-data": "AAAA"}),
    ] {
        let cluster = json!({"server": format!("https://me:PLANTED-6@{address}"), "insecure-skip-tls-verify": true});
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, kubeconfig.to_string()).unwrap();
        let run = kubewinch(&format!("cluster status --v=5 --kubeconfig {}", file.path().display()));
        assert!(run.stderr.contains("error: ") && !run.stderr.contains(MARK), "{user}: {}", run.stderr);
    }
}
