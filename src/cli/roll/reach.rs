//! Turns the flags for reach into a transport.

use std::collections::BTreeMap;

use crate::cli::args::cluster::Reach;
use crate::error::Result;
use crate::host::Disk;
use crate::transport::ssh::Ssh;
use crate::transport::{agent_binary, read_addresses};

pub fn addresses(args: &Reach) -> Result<BTreeMap<String, String>> {
    Ok(args.node_addresses.as_deref().map(read_addresses).transpose()?.unwrap_or_default())
}

pub fn ssh(args: &Reach, addresses: BTreeMap<String, String>, is_preview: bool) -> Result<Ssh> {
    args.ssh_config.as_ref().map(|file| Disk::system().require(file)).transpose()?;
    let ssh =
        Ssh::new(args.ssh_config.clone(), args.ssh_user.clone(), addresses, agent_binary::collect(&args.node_binary)?);
    Ok(if is_preview { ssh.for_dry_run() } else { ssh })
}
