//! The main processes of the two systemd units that go with a stand-in API server.

use std::time::Duration;

use crate::engine::machine::ThisMachine;
use crate::engine::stand_in::remove_unless_needed;
use crate::error::{Error, Result};
use crate::facts::probe;
use crate::host::Disk;
use crate::host::stand_in::{Owner, hold_redirect};
use crate::model::Component;
use crate::report;

pub async fn redirect() -> Result<()> {
    let listener = |component| {
        let address = probe::manifest(&Disk::system(), component)?.listener();
        address.ok_or_else(|| Error::failed(format!("{component} has no port")))
    };
    hold_redirect(listener(Component::ApiServer)?.port(), listener(Component::StandIn)?).await
}

/// Looks after a stand-in whose run has ended, until it has been removed.
pub async fn watch() -> Result<()> {
    while let Some(owner) = Owner::load()? {
        if !owner.is_alive()
            && let Err(error) = remove_unless_needed(&ThisMachine::new(&owner.node)?).await
        {
            report::warn(error);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}
