//! What an operator or another tool has set on purpose is kept, and listed.

use serde_json::{Value, json};

use crate::{dry_run, edit_container, store_arg};

const COREDNS: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";
const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";

/// Whether a line of the dry run starts with `start`, such as `+` or `update`, and contains `text`.
fn has_line(said: &str, start: &str, text: &str) -> bool {
    assert!(said.starts_with("status: 0"), "{said}");
    said.lines().any(|line| line.trim_start().starts_with(start) && line.contains(text))
}

#[test]
fn a_stored_address_of_another_node_does_not_replace_this_nodes() {
    for (section, flag, value) in [
        ("/apiServer", "advertise-address", "10.77.0.9"),
        ("/etcd/local", "listen-peer-urls", "https://10.77.0.9:2380"),
    ] {
        let said = dry_run(|facts| store_arg(facts, section, flag, value));
        assert!(!has_line(&said, "+", &format!("--{flag}=")) && said.contains(flag), "{said}");
    }
}

#[test]
fn tcp_probes_survive_the_renaming_of_the_probe_port() {
    let said = dry_run(|facts| {
        edit_container(facts, "kube-apiserver", |container| {
            for name in ["livenessProbe", "readinessProbe", "startupProbe"] {
                let http = container[name].as_object_mut().unwrap().remove("httpGet").unwrap();
                container[name]["tcpSocket"] = json!({"port": http["port"]});
            }
        });
    });
    assert!(!has_line(&said, "-", "tcpSocket") && !has_line(&said, "+", "httpGet"), "{said}");
}

#[test]
fn a_custom_coredns_image_is_kept() {
    let image = "registry.k8s.io/coredns/coredns:v1.12.0-100";
    let said =
        dry_run(|facts| facts["objects"][COREDNS]["spec"]["template"]["spec"]["containers"][0]["image"] = image.into());
    assert!(!has_line(&said, "+", "coredns:v1.12.1") && said.contains("v1.12.0-100 is a custom build"), "{said}");
}

#[test]
fn an_addon_that_helm_manages_is_left_to_helm() {
    for (workload, name) in [(COREDNS, "coredns"), (KUBE_PROXY, "kube-proxy")] {
        let changes = |said: &str| ["pull", "create", "update"].iter().any(|verb| has_line(said, verb, name));
        assert!(changes(&dry_run(|_| {})));
        let said = dry_run(|facts| {
            facts["objects"][workload]["metadata"]["labels"]["app.kubernetes.io/managed-by"] = "Helm".into();
        });
        assert!(!changes(&said) && said.contains("Helm"), "{said}");
    }
}

#[test]
fn a_renewal_never_shortens_a_certificate() {
    let expire = |date: &'static str| {
        move |facts: &mut Value| facts["node"]["certificates"]["leaves"][0]["summary"]["notAfter"] = date.into()
    };
    let renews = |said: &str| said.lines().any(|line| line.trim().starts_with("renew") && line.contains(" admin.conf"));
    assert!(renews(&dry_run(expire("2027-06-01T00:00:00Z"))));
    let said = dry_run(expire("2125-06-01T00:00:00Z"));
    assert!(said.starts_with("status: 0") && !renews(&said) && said.contains(" admin.conf"), "{said}");
}
