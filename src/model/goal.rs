//! What a roll is for. A roll's record stores it, so the serialised names are stable.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Goal {
    #[default]
    Upgrade,
    /// Brings every node to the cluster's configuration, and changes no version.
    Sync { renew_certs: bool, all_nodes: bool },
    /// Takes the last upgrade back.
    Rollback,
    /// Restores an etcd snapshot. It is only recorded, and is not a roll.
    Restore,
}

/// The two steps of a minor upgrade that soaks in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SoakStep {
    Begin,
    Commit,
}

impl Goal {
    pub fn is_upgrade(&self) -> bool {
        *self == Self::Upgrade
    }

    pub fn is_sync(self) -> bool {
        matches!(self, Self::Sync { .. })
    }

    pub fn is_rollback(self) -> bool {
        self == Self::Rollback
    }

    pub fn renews_certificates(self) -> bool {
        matches!(self, Self::Sync { renew_certs: true, .. })
    }

    pub fn drains_all_nodes(self) -> bool {
        matches!(self, Self::Sync { all_nodes: true, .. })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Upgrade => "upgrade",
            Self::Sync { .. } => "sync",
            Self::Rollback => "rollback",
            Self::Restore => "restore",
        }
    }
}
