//! `certs check-expiration` and `certs renew`, from the node's own files.

use console::style;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::args::shared::Form;
use crate::api::Api;
use crate::engine::journal::NodeAccess;
use crate::engine::machine::ThisMachine;
use crate::engine::{DEFAULT_TIMEOUT, Engine, signals};
use crate::error::{Error, Result};
use crate::facts::{Facts, Node, cluster};
use crate::model::{Component, ObjectRef, Step, paths};
use crate::phases::{config_fetch, preflight};
use crate::pki::{self, LeafState, Renewal, Summary};
use crate::report::{self, count, table};

const DEFAULT_VALIDITY: SignedDuration = SignedDuration::from_hours(365 * 24);

fn leaves(node: &Node) -> impl Iterator<Item = &LeafState> {
    node.certificates.leaves.iter().chain(&node.kubelet.credential)
}

pub async fn check_expiration(form: Form) -> Result<()> {
    preflight::require_root()?;
    let (node, now) = (preflight::read_node().await?, Timestamp::now());
    let row = |name: String, summary: &Summary, renewer: &str| {
        let left = match summary.not_after.duration_since(now) {
            left if !left.is_positive() => style("expired".to_owned()).red(),
            left if summary.expires_soon(now) => {
                style(format!("{}d {}h", left.as_hours() / 24, left.as_hours() % 24)).yellow()
            }
            left => style(format!("{}d", left.as_hours() / 24)),
        };
        [name, summary.not_after.strftime("%F %R UTC").to_string(), left.to_string(), renewer.to_owned()]
    };
    let renewer = |state: &LeafState| match state.renewal {
        _ if state.leaf.name == pki::KUBELET => "the kubelet",
        Renewal::Possible => "kubewinch",
        _ => "its authority",
    };
    let authorities = &node.certificates.authorities;
    let short = |path: &std::path::Path| path.strip_prefix(paths::PKI).unwrap_or(path).display().to_string();
    let rows = leaves(&node).map(|state| row(state.leaf.name.clone(), &state.summary, renewer(state)));
    let rows = rows.chain(authorities.iter().map(|(path, summary)| row(short(path), summary, "you")));
    let entry = |state: &LeafState| json!({"name": state.leaf.name, "expirationDate": state.summary.not_after, "externallyManaged": state.renewal != Renewal::Possible});
    let document = json!({
        "certificates": leaves(&node).map(entry).collect::<Vec<_>>(),
        "certificateAuthorities": authorities.iter().map(|(path, summary)| json!({"name": short(path), "expirationDate": summary.not_after})).collect::<Vec<_>>(),
    });
    super::print(form, &document, || table::render(["CERTIFICATE", "EXPIRES", "LEFT", "WHO RENEWS IT"], rows));
    Ok(())
}

pub async fn renew(names: &[String]) -> Result<()> {
    let _lock = preflight::lock_host("certs renew").await?;
    let (node, now) = (preflight::read_node().await?, Timestamp::now());
    let chosen = choose(&node, names, now)?;
    let valid_for = configured_validity().await.unwrap_or(DEFAULT_VALIDITY);
    let mut steps: Vec<_> = chosen.iter().map(|state| state.renewal_step(valid_for)).collect();

    // An API server whose certificates had run out is crashing, or holds connections that fail.
    let was_broken = chosen.iter().any(|state| state.summary.not_after <= now && !state.leaf.name.ends_with(".conf"));
    let restarted = if was_broken { vec![Component::ApiServer] } else { Vec::new() };
    steps.extend(restarted.iter().map(|component| Step::RestartPod { component: *component }));
    steps.extend(chosen.iter().any(|state| state.leaf.name == pki::KUBELET).then_some(Step::RestartKubelet));
    steps.extend(pki::reload_steps(&chosen, &restarted));

    signals::defer()?;
    let access = NodeAccess::of(&node, paths::ADMIN_CONF.into());
    let engine = Engine { machine: &ThisMachine::new(&access)?, timeout: DEFAULT_TIMEOUT };
    for step in &steps {
        engine.perform(step).await?;
    }
    report::result(format!(
        "Renewed {}, until {}.",
        count(chosen.len(), "certificate"),
        (now + valid_for).strftime("%F")
    ));
    if chosen.iter().any(|state| state.leaf.name == "admin.conf") {
        report::result(format!("Copies of {}, such as ~/.kube/config, still hold the old one.", paths::ADMIN_CONF));
    }
    Ok(())
}

fn choose<'a>(node: &'a Node, names: &[String], now: Timestamp) -> Result<Vec<&'a LeafState>> {
    let all = names.is_empty() || names == ["all"];
    if let Some(unknown) = names.iter().find(|name| !all && !leaves(node).any(|state| state.leaf.name == **name)) {
        return Err(Error::failed(format!("this node has no certificate named {unknown}"))
            .hint("`kubewinch certs check-expiration` lists them"));
    }
    // The kubelet rotates its own, as long as that has not run out.
    let is_wanted = |state: &&LeafState| {
        names.contains(&state.leaf.name) || all && (state.leaf.name != pki::KUBELET || state.summary.not_after <= now)
    };
    let (chosen, external): (Vec<_>, Vec<_>) =
        leaves(node).filter(is_wanted).partition(|state| state.renewal == Renewal::Possible);
    for state in external {
        let reason = if let Renewal::Broken(reason) = &state.renewal {
            reason
        } else {
            "its authority's key is not on this node"
        };
        report::warn(format!("{} is left alone: {reason}", state.leaf.name));
    }
    if chosen.is_empty() {
        return Err(Error::refused("there is no certificate that this node can renew")
            .hint("run this on a control plane that holds the authority's key"));
    }
    Ok(chosen)
}

async fn configured_validity() -> Option<SignedDuration> {
    let api = Api::connect(paths::ADMIN_CONF.as_ref()).await.ok()?.with_retry_timeout(std::time::Duration::ZERO);
    let wanted = [config_fetch::KUBEADM.0, config_fetch::KUBELET.0].map(ObjectRef::config_map);
    let facts = Facts { objects: cluster::objects(&api, wanted).await.ok()?, ..Facts::default() };
    Some(config_fetch::settings(&facts, &Default::default()).ok()?.cluster.certificate_validity())
}
