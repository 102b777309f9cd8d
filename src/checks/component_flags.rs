//! Checks for flags that the target does not have, or whose values it rejects. A component exits at startup on either.

use super::settings::{self, HIDDEN_METRICS, Source};
use super::{CheckContext, Findings, etcd_flags};
use crate::kubeadm::addons::Addon;
use crate::kubeadm::release::Change;
use crate::kubeadm::removals::{self, Setting};
use crate::model::Version;
use crate::yaml;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let version = &context.destination.version;
    for source in settings::sources(context) {
        let setting = Setting::Flag { component: source.component };
        for (name, _) in source.flags.iter().filter(|(name, _)| setting.is_rejected(name, version)) {
            let message = source.lacks(version, &format!("flag --{name}"));
            findings.add(source.severity, message, source.fix(setting, name, version));
        }
        for (flag, entry, fix) in rejected_values(&source, version) {
            let message =
                format!("{} {version} rejects --{flag}={entry}, which is set in {}", source.component, source.place);
            findings.add(source.severity, message, fix);
        }
    }
    etcd_flags::check(context, findings);
    let proxy = context
        .facts
        .object(&Addon::KubeProxy.config_map())
        .filter(|_| context.destination.has(Change::IpvsDeprecated));
    let proxy = proxy.and_then(|found| yaml::parse(found["data"]["config.conf"].as_str()?, "").ok());
    if proxy.is_some_and(|config| config["mode"] == "ipvs") {
        let message = format!("kube-proxy's ipvs mode is deprecated in {version}");
        findings.advise(message, "plan a move to mode nftables in ConfigMap kube-proxy");
    }
    for reason in settings::unread(context) {
        findings.unchecked(
            format!("some flags and gates are unknown: {reason}"),
            "fix that, or use an administrator's kubeconfig",
        );
    }
    if removals::is_partial(version) {
        let is_asked = context.destination.generated().is_some();
        let settings = if is_asked { "admission plugins and flag values" } else { "flags, gates and plugins" };
        let message = format!("the list of {settings} that {version} rejects is partial");
        findings.unchecked(message, "compare your settings with that release's notes");
    }
}

/// Returns each flag with a value that is tied to other releases, with that value and its fix.
fn rejected_values<'a>(source: &'a Source, version: &Version) -> Vec<(&'static str, &'a str, String)> {
    let minor_in = |entry: &str| entry.trim_start_matches("kube=").strip_prefix("1.")?.parse::<u64>().ok();
    let (minor, previous) = (version.minor(), version.minor().saturating_sub(1));
    // A release emulates, and stays compatible with, up to three earlier minors, and none before 1.31.
    let emulated = minor.saturating_sub(3).max(31).min(minor)..=minor;
    let is_unregistered = |entry: &&str| {
        let group_version: Vec<_> = entry.split('=').next().unwrap_or_default().trim().split('/').take(2).collect();
        removals::is_unregistered(&group_version.join("/"), version)
    };
    let apis = source.entries("runtime-config").filter(is_unregistered);
    let metrics = source.entries(HIDDEN_METRICS).filter(|entry| minor_in(entry) != Some(previous));
    let emulation = ["emulated-version", "min-compatibility-version"].into_iter();
    let emulation = emulation.flat_map(|flag| source.entries(flag).map(move |entry| (flag, entry)));
    let emulation = emulation.filter(|(_, entry)| minor_in(entry).is_some_and(|wanted| !emulated.contains(&wanted)));
    apis.map(|entry| ("runtime-config", entry, "remove that entry: the API version no longer exists".to_owned()))
        .chain(
            metrics
                .map(|entry| (HIDDEN_METRICS, entry, format!("remove it, or set it to 1.{previous} in this upgrade"))),
        )
        .chain(
            emulation.map(|(flag, entry)| (flag, entry, format!("remove it, or use 1.{} or later", emulated.start()))),
        )
        .collect()
}
