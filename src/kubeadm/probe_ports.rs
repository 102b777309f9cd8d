//! From 1.34 on, kubeadm's probes refer to their port by name. That is the same port, so it must not conflict with a
//! local edit of the probe.

use serde_json::Value;

use crate::model::json::JsonExt;

/// Returns `base` with each probe's port number replaced by the name that `target` has newly given to that port.
pub fn named_as_in(base: &Value, target: &Value) -> Value {
    let mut renamed = base.clone();
    for container in ["/spec/containers/0", "/spec/template/spec/containers/0"] {
        let (old_ports, ports) =
            (base.items(&format!("{container}/ports")), target.items(&format!("{container}/ports")));
        for probe in ["livenessProbe", "readinessProbe", "startupProbe"] {
            let pointer = format!("{container}/{probe}/httpGet/port");
            let Some((name, number)) = target.pointer(&pointer).zip(renamed.pointer_mut(&pointer)) else { continue };
            if ports.iter().any(|port| port["name"] == *name && port["containerPort"] == *number)
                && old_ports.iter().all(|port| port["name"] != *name)
            {
                *number = name.clone();
            }
        }
    }
    renamed
}
