//! Finds the settings in etcd's manifest with which a restart would lose members or data.

use std::path::{Path, PathBuf};

use super::kubelet_command::parse_bool;
use super::manifest::Manifest;
use crate::error::{Error, Result};
use crate::model::json::JsonExt;
use crate::yaml;

pub const CHECK: &str = "EtcdData";
/// Meant for one start after a disaster. At every start it removes all other members from the cluster.
const FORCE_NEW_CLUSTER: &str = "force-new-cluster";

/// The file on the host from which etcd takes all its settings, if it has `--config-file`.
pub fn config_file(etcd: &Manifest) -> Option<PathBuf> {
    etcd.host_path(&etcd.flag("config-file")?)
}

/// Refuses a manifest that would start etcd with `--force-new-cluster`. `read` returns the text of a file on the host.
pub fn require_restartable(etcd: &Manifest, read: impl Fn(&Path) -> Option<String>) -> Result<()> {
    let refuse = |place: String| {
        let cause = format!("etcd would restart with --{FORCE_NEW_CLUSTER}, which removes every other member");
        Err(Error::refused(cause).hint(format!(
            "it is for one start: remove it from {place}, from patches, and from etcd.local in the ClusterConfiguration"
        )))
    };
    let container = etcd.container();
    let words = container.items("/command").iter().chain(container.items("/args")).map(|word| word.text("").to_owned());
    // A value from elsewhere cannot be read here, so it counts as true.
    let variables =
        container.items("/env").iter().filter(|one| one["valueFrom"].is_object() || !one.text("/value").is_empty());
    let variables = variables.map(|one| format!("{}={}", one.text("/name"), one.text("/value")));
    if words.chain(variables).any(|text| forces_new_cluster(&text)) {
        return refuse(etcd.component.manifest().display().to_string());
    }
    let Some(path) = config_file(etcd) else { return Ok(()) };
    let name = path.display().to_string();
    let unknown = || Error::refused(format!("etcd's --config-file {name} cannot be read")).hint("restore that file");
    let settings = yaml::parse(&read(&path).ok_or_else(unknown)?, &name)?;
    // Go matches a field's name without regard to case.
    let mut given =
        settings.as_object().into_iter().flatten().filter(|(key, _)| key.eq_ignore_ascii_case(FORCE_NEW_CLUSTER));
    if given.any(|(_, value)| *value != false && !value.is_null()) { refuse(name) } else { Ok(()) }
}

/// Whether a word, a variable or a shell script turns the setting on, as a flag or as `ETCD_FORCE_NEW_CLUSTER`.
fn forces_new_cluster(text: &str) -> bool {
    text.to_lowercase().replace('_', "-").split(FORCE_NEW_CLUSTER).skip(1).any(|rest| {
        let value = rest.strip_prefix('=').map(|rest| rest.trim_start_matches(['"', '\'']));
        value.and_then(|value| parse_bool(value.split(|c: char| !c.is_alphanumeric()).next()?)) != Some(false)
    })
}

/// Refuses a new manifest with which etcd would look for its database or its write-ahead log in another place.
pub fn require_same_storage(old: &Manifest, new: &Manifest) -> Result<()> {
    let places = |etcd: &Manifest| {
        let on_host = |inside: &str| {
            Some(etcd.host_path(inside)?.join(etcd.mount_of(inside)?.text("/subPathExpr")).components().collect())
        };
        let data = etcd.flag("data-dir").unwrap_or_default();
        let log = etcd.flag("wal-dir").filter(|folder| !folder.is_empty()).unwrap_or(format!("{data}/member/wal"));
        [
            ("database (--data-dir)", on_host(&format!("{data}/member/snap"))),
            ("write-ahead log (--wal-dir)", on_host(&log)),
            ("settings (--config-file)", config_file(etcd)),
        ]
    };
    let shown = |path: Option<PathBuf>| path.map_or("no place on the host".into(), |path| path.display().to_string());
    let Some(((what, from), (_, to))) = places(old).into_iter().zip(places(new)).find(|(old, new)| old != new) else {
        return Ok(());
    };
    Err(Error::refused(format!("etcd would look for its {what} in {} instead of {}", shown(to), shown(from))).hint(
        "take that change out; to move the data, stop that member, move the files, and edit its manifest by hand",
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::Component;

    fn etcd(words: &[&str], variables: Value) -> Manifest {
        let container = json!({
            "name": "etcd", "command": ([&["etcd", "--data-dir=/data"], words].concat()), "env": variables,
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        });
        let volumes = [json!({"name": "data", "hostPath": {"path": "/var/lib/etcd"}})];
        Manifest::of(Component::Etcd, json!({"spec": {"containers": [container], "volumes": volumes}}))
    }

    #[test]
    fn force_new_cluster_is_found_however_it_is_given() {
        let is_refused = |etcd: Manifest, file: &str| require_restartable(&etcd, |_| Some(file.into())).is_err();
        for (word, is_on) in [
            ("--force-new-cluster", true),
            ("-force-new-cluster=1", true),
            ("--force-new-cluster=$(RECOVER)", true),
            ("ETCD_FORCE_NEW_CLUSTER=true exec etcd", true),
            ("exec etcd --force-new-cluster=false --force-new-cluster", true),
            ("--force-new-cluster=false", false),
            ("exec etcd --force-new-cluster='0' --name=a", false),
        ] {
            assert_eq!(is_refused(etcd(&[word], Value::Null), ""), is_on, "{word}");
        }
        for (variable, is_on) in [
            (json!({"name": "ETCD_FORCE_NEW_CLUSTER", "value": "true"}), true),
            (json!({"name": "ETCD_FORCE_NEW_CLUSTER", "valueFrom": {"fieldRef": {}}}), true),
            (json!({"name": "MORE_FLAGS", "value": "--force-new-cluster"}), true),
            (json!({"name": "ETCD_FORCE_NEW_CLUSTER", "value": "false"}), false),
            (json!({"name": "ETCD_FORCE_NEW_CLUSTER"}), false),
        ] {
            assert_eq!(is_refused(etcd(&[], json!([variable])), ""), is_on, "{variable}");
        }
        let with_file = || etcd(&["--config-file=/data/etcd.yaml"], Value::Null);
        assert!(is_refused(with_file(), "Force-New-Cluster: true"));
        assert!(!is_refused(with_file(), "# force-new-cluster: true\nforce-new-cluster: false"));
        assert!(require_restartable(&with_file(), |_| None).unwrap_err().cause.contains("/var/lib/etcd/etcd.yaml"));
    }

    #[test]
    fn a_moved_log_or_database_is_refused_and_another_spelling_of_the_same_place_is_not() {
        let old = etcd(&[], Value::Null);
        let mut covered = old.clone();
        let mounts = json!([{"name": "data", "mountPath": "/data"}, {"name": "fast", "mountPath": "/data/member/wal"}]);
        covered.pod["spec"]["containers"][0]["volumeMounts"] = mounts;
        for (new, flag) in [
            (etcd(&["--wal-dir=/data/fast"], Value::Null), "--wal-dir"),
            (etcd(&[], json!([{"name": "ETCD_WAL_DIR", "value": "/fast"}])), "--wal-dir"),
            (covered, "--wal-dir"),
            (etcd(&["--data-dir=/data/new"], Value::Null), "--data-dir"),
            (etcd(&["--config-file=/data/etcd.yaml"], Value::Null), "--config-file"),
        ] {
            assert!(require_same_storage(&old, &new).unwrap_err().cause.contains(flag), "{flag}");
            assert!(require_same_storage(&new, &old).is_err() && require_same_storage(&new, &new).is_ok());
        }
        assert_eq!(require_same_storage(&old, &etcd(&["--wal-dir=/data/member/wal/"], Value::Null)), Ok(()));
    }
}
