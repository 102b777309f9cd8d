//! What a roll is for. A roll's record stores it, so the serialised names are stable.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Goal {
    #[default]
    Upgrade,
    /// Brings every node to the cluster's configuration, and changes no version.
    Sync { renew_certs: bool, all_nodes: bool },
}

impl Goal {
    pub fn is_upgrade(&self) -> bool {
        *self == Self::Upgrade
    }

    pub fn is_sync(self) -> bool {
        matches!(self, Self::Sync { .. })
    }

    pub fn renews_certificates(self) -> bool {
        matches!(self, Self::Sync { renew_certs: true, .. })
    }

    pub fn drains_all_nodes(self) -> bool {
        matches!(self, Self::Sync { all_nodes: true, .. })
    }

    pub fn name(self) -> &'static str {
        if self.is_sync() { "sync" } else { "upgrade" }
    }
}
