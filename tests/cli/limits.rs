//! Input past a documented limit is refused with status 3, and input below it is accepted.

use serde_json::{Value, json};

use crate::{CAPTURE, patches, transcript};

fn patched(name: &str, patch: &Value) -> String {
    let folder = patches(name, patch);
    transcript(&format!("upgrade diff v1.34.3 --patches {}", folder.path().display()), CAPTURE.as_ref())
}

fn variables(count: usize) -> Value {
    let list: Vec<_> = (0..count).map(|index| json!({"name": format!("E{index}"), "value": "x"})).collect();
    json!({"spec": {"containers": [{"name": "kube-scheduler", "env": list}]}})
}

#[test]
fn a_patch_that_grows_or_nests_past_the_limits_is_refused_by_name() {
    let copy = |index| json!({"op": "copy", "from": "/metadata", "path": format!("/metadata/x{index}")});
    let nested = (0..100).fold(json!(1), |inner, _| json!({"a": inner}));
    for (name, patch) in [
        ("kube-scheduler+json.json", (0..30).map(copy).collect()),
        ("kube-scheduler+merge.json", nested),
        ("kube-scheduler.json", variables(100_000)),
    ] {
        let said = patched(name, &patch);
        assert!(said.starts_with("status: 3") && said.contains(name), "{said:.500}");
    }
}

#[test]
fn a_patch_with_thousands_of_entries_is_applied() {
    let said = patched("kube-scheduler.json", &variables(2000));
    assert!(said.starts_with("status: 0") && said.contains("name: E1999"), "{said:.500}");
}
