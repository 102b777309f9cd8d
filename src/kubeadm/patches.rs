//! Parses and applies the kubeadm patches in a `--patches` directory.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::decode::{Source, decode};
use super::meaning::{Place, is_quantity, same_at};
use super::shape::Shape;
use super::{quantity, strategic};
use crate::error::{Error, Result};
use crate::model::json::JsonExt;
use crate::yaml;

pub const KUBELET: &str = "kubeletconfiguration";
pub const COREDNS: &str = "corednsdeployment";
pub const KUBE_PROXY: &str = "kubeproxydaemonset";
const TARGETS: [&str; 7] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", KUBELET, COREDNS, KUBE_PROXY];

/// The most patches in a folder. Each is followed by a validation of the whole object.
const MAX_PATCHES: usize = 256;
/// The size limit for a patched object, and for all that one patch copies or moves. etcd stores nothing larger.
const MAX_BYTES: usize = 1536 << 10;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug)]
enum Style {
    Strategic,
    Merge,
    Json,
}

#[derive(Clone, Debug)]
struct Patch {
    file: String,
    target: &'static str,
    style: Style,
    body: Value,
}

#[derive(Clone, Debug, Default)]
pub struct Patches {
    patches: Vec<Patch>,
    pub warnings: Vec<String>,
}

impl Patches {
    /// Adds one patch file, named `target[suffix][+type].yaml` or `.json`. A file with any other name is skipped with a
    /// warning, and `read` is not called for it.
    pub fn add(&mut self, file: &str, read: impl FnOnce() -> Result<String>) -> Result<()> {
        let name = file.rsplit('/').next().unwrap_or(file);
        let Some(stem) = name.strip_suffix(".yaml").or(name.strip_suffix(".json")) else {
            self.warnings.push(format!("skipping {file}: the name of a patch ends in .yaml or .json"));
            return Ok(());
        };
        let Some(target) = TARGETS.into_iter().find(|target| stem.starts_with(target) && !stem.contains('.')) else {
            let form = format!("TARGET[SUFFIX][+TYPE], where TARGET is one of {}", TARGETS.join(", "));
            self.warnings.push(format!("skipping {file}: a patch is named {form}"));
            return Ok(());
        };
        let style = match stem.split_once('+').map(|(_, style)| style) {
            None | Some("strategic") => Style::Strategic,
            Some("merge") => Style::Merge,
            Some("json") => Style::Json,
            Some(other) => {
                return Err(Error::invalid(format!("{file}: there is no patch type {other:?}"))
                    .hint("after the + write strategic, merge or json"));
            }
        };
        let bodies = yaml::parse_all(&read()?, file)?;
        if bodies.is_empty() {
            self.warnings.push(format!("skipping {file}: it is empty"));
        }
        if self.patches.len() + bodies.len() > MAX_PATCHES {
            return Err(Error::invalid(format!("with {file} there are more than {MAX_PATCHES} patches"))
                .hint("merge the patches of each target into one"));
        }
        for body in bodies {
            crate::redact::remember(&body);
            if body.is_array() != matches!(style, Style::Json) || !(body.is_array() || body.is_object()) {
                return Err(Error::invalid(format!("{file} does not hold the type of patch that its name says"))
                    .hint("a list of operations needs +json in the name; the other types are mappings"));
            }
            self.patches.push(Patch { file: file.to_owned(), target, style, body });
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.patches.is_empty()
    }

    /// Whether any patch applies to this target.
    pub fn touch(&self, target: &str) -> bool {
        self.patches.iter().any(|patch| patch.target == target)
    }

    /// Returns the document with every patch for this target applied, in order.
    pub fn apply(&self, target: &str, document: &Value) -> Result<Value> {
        let mut patched = document.clone();
        for patch in self.patches.iter().filter(|patch| patch.target == target) {
            patch.apply(&mut patched).and_then(|()| require_within_limits(&patched, 0, &mut 0)).map_err(|fault| {
                Error::invalid(format!("{} cannot be applied to {target}: {fault}", patch.file))
                    .hint("correct the patch; `kubewinch upgrade diff` without --patches shows what it applies to")
            })?;
            patched.drop_nulls();
            normalise(Place::default(), &mut patched);
            for list in ["/spec/containers", "/spec/initContainers"] {
                // Adds `resources: {}`, which kubeadm writes for every container, even one that a patch added.
                let containers = patched.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
                containers.for_each(|container| container.fill_from(&serde_json::json!({"resources": {}})));
            }
            validate(&patched, document, &patch.file)?;
        }
        Ok(patched)
    }
}

impl Patch {
    fn apply(&self, document: &mut Value) -> Result<(), String> {
        match self.style {
            Style::Strategic => strategic::apply(document, &self.body),
            Style::Merge => {
                json_patch::merge(document, &self.body);
                Ok(())
            }
            Style::Json => {
                let operations: json_patch::Patch = serde_json::from_value(self.body.clone())
                    .map_err(|_| "every operation needs a known op, a path, and a value or a from")?;
                let mut copied = 0;
                for (index, operation) in operations.iter().enumerate() {
                    // A copy can double the document, and a move can nest it ever deeper.
                    let (written, value) = (&self.body[index], &self.body[index]["value"]);
                    let source = written["from"].as_str().and_then(|from| document.pointer(from)).unwrap_or(value);
                    require_within_limits(source, written.text("/path").matches('/').count(), &mut copied)?;
                    json_patch::patch(document, std::slice::from_ref(operation)).map_err(|mut error| {
                        error.operation = index;
                        error.to_string()
                    })?;
                }
                Ok(())
            }
        }
    }
}

/// Checks a value that lies `depth` levels down in an object, and adds its size to `total`.
fn require_within_limits(value: &Value, depth: usize, total: &mut usize) -> Result<(), String> {
    *total += value.as_str().map_or(1, str::len);
    match value {
        _ if depth > MAX_DEPTH => Err(format!("the result is nested more than {MAX_DEPTH} levels deep")),
        _ if *total > MAX_BYTES => Err(format!("it makes more than {} KiB of data", MAX_BYTES >> 10)),
        Value::Array(items) => items.iter().try_for_each(|item| require_within_limits(item, depth + 1, total)),
        Value::Object(members) => members.iter().try_for_each(|(key, member)| {
            *total += key.len();
            require_within_limits(member, depth + 1, total)
        }),
        _ => Ok(()),
    }
}

/// Normalises values to the form that Kubernetes serialises: `cpu: 0.5` becomes `500m`, and `readOnly: false` is
/// removed.
fn normalise(place: Place, value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| normalise(place, item)),
        Value::Object(members) => {
            members.retain(|name, member| {
                *member != false || !same_at(place.child(Shape::Mapping, name), member, &Value::Null)
            });
            for (name, member) in members {
                normalise(place.child(Shape::Mapping, name), member);
            }
        }
        _ if is_quantity(place) => {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            *value = quantity::canonical(&text).unwrap_or(text).into();
        }
        _ => {}
    }
}

/// Checks that the patched object is still valid and has the same kind and name. The kubelet ignores a manifest that it
/// cannot decode, so the component would stop running.
fn validate(patched: &Value, original: &Value, file: &str) -> Result<()> {
    let name = format!("after {file}");
    let source = Source { name: &name, text: "" };
    let fault = |fault| Err(Error::invalid(format!("{name}: {fault}")).hint("correct the patch"));
    let identity = ["/apiVersion", "/kind", "/metadata/name", "/metadata/namespace"];
    if identity.iter().any(|pointer| patched.pointer(pointer) != original.pointer(pointer)) {
        return fault("the object has another kind or name");
    }
    let pod = match patched.text("/kind") {
        "Pod" => decode::<Pod>(patched, source).map(|_| patched)?,
        "Deployment" => decode::<Deployment>(patched, source).map(|_| &patched["spec"]["template"])?,
        "DaemonSet" => decode::<DaemonSet>(patched, source).map(|_| &patched["spec"]["template"])?,
        _ => return Ok(()),
    };
    let containers = pod.items("/spec/containers");
    if containers.is_empty() || containers.iter().any(|c| c.text("/image").is_empty() || c.text("/name").is_empty()) {
        return fault("a container has no name or image; check the container's name in the patch");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn patched(file: &str, text: &str) -> Result<Value> {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "etcd", "image": "e"}]}});
        let mut patches = Patches::default();
        patches.add(file, || Ok(text.to_owned()))?;
        patches.apply("etcd", &pod)
    }

    #[test]
    fn a_patch_error_names_the_file_but_not_its_content() {
        for (file, text) in [
            ("etcd+jason.yaml", "{}"),
            ("etcd.yaml", "a: [s3cret"),
            ("etcd.yaml", "- op: s3cret"),
            ("etcd.yaml", "spec: {containers: [{image: s3cret}]}"),
            ("etcd.yaml", "spec: {containers: [{name: s3cret}]}"),
            ("etcd.yaml", "spec: {hostNetwork: s3cret}"),
            ("etcd+merge.yaml", "kind: s3cret"),
            ("etcd+json.yaml", "- {op: s3cret, path: /a}"),
            ("etcd+json.yaml", "- {op: test, path: /kind, value: s3cret}"),
            ("etcd+json.yaml", "- {op: replace, path: '', value: s3cret}"),
        ] {
            let error = patched(file, text).unwrap_err();
            assert_eq!(error.kind, crate::error::Kind::Invalid);
            assert!(error.cause.contains(file) && !error.cause.contains("s3cret"), "{error}");
        }
    }

    #[test]
    fn patches_past_the_limits_are_refused() {
        let doubling = (0..60).map(|n| json!({"op": "copy", "from": "/spec", "path": format!("/spec/x{n}")}));
        let nest = json!([
            {"op": "add", "path": "/b", "value": {}},
            {"op": "move", "from": "/spec", "path": "/b/c"},
            {"op": "move", "from": "/b", "path": "/spec"},
        ]);
        let nesting = nest.items("").iter().cycle().take(3000).cloned();
        for (text, cause) in [
            (doubling.collect::<Value>().to_string(), "more than 1536 KiB"),
            (nesting.collect::<Value>().to_string(), "more than 64 levels"),
            ("[]\n---\n".repeat(300), "more than 256 patches"),
        ] {
            let error = patched("etcd+json.yaml", &text).unwrap_err();
            assert!(error.cause.contains(cause) && error.cause.contains("etcd+json.yaml"), "{error}");
        }
    }

    /// A patch is refused, or gives a Pod that is still the same one.
    fn check_any_patch(text: &str) {
        for file in ["etcd.yaml", "etcd+merge.yaml", "etcd+json.yaml"] {
            match patched(file, text) {
                Ok(pod) => assert!(pod["kind"] == "Pod" && !pod.items("/spec/containers").is_empty()),
                Err(error) => assert!(error.kind == crate::error::Kind::Invalid && error.cause.contains(file)),
            }
        }
    }

    const SAMPLES: [&str; 2] = [
        "spec:\n  $setElementOrder/containers: [{name: b}, {name: etcd}]\n  containers:\n  - {name: b, image: b}\n  \
         - name: etcd\n    env: [{$patch: replace}, {name: A, value: x}]\n    resources: {limits: {cpu: 0.5}}\n    \
         ports: [{containerPort: 1, $patch: delete}]\n    $retainKeys: [name, image, env]\n",
        "- {op: add, path: /spec/containers/0/args, value: [a]}\n- {op: copy, from: /spec, path: /metadata}\n\
         - {op: move, from: /spec/containers/0/args, path: /spec/containers/0/command}\n",
    ];

    #[test]
    fn fuzz_the_text_of_patches() {
        crate::fuzz::texts(&SAMPLES, check_any_patch);
    }

    #[test]
    fn fuzz_the_structure_of_patches() {
        let samples = SAMPLES.map(|text| yaml::parse_all(text, "").unwrap().remove(0));
        crate::fuzz::documents(&samples, |[patch]| check_any_patch(&patch.to_string()));
    }
}
