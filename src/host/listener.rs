//! Finds the API server process that listens on a port, and gets copies of its sockets.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};

use rustix::net::sockopt::socket_acceptconn;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::system;
use crate::error::{Error, Result};
use crate::model::Component;

pub struct ApiServerProcess {
    /// Its folder in /proc.
    pub folder: PathBuf,
    pub listener: TcpStream,
}

impl ApiServerProcess {
    /// Any user can name a process so. Only the address, which one socket alone can hold, tells the right one.
    pub fn listening_on(is_wanted: impl Fn(SocketAddr) -> bool) -> Result<Self> {
        let own_network = fs::read_link("/proc/self/ns/net").ok();
        for folder in system::processes_named(Component::ApiServer.name()) {
            if fs::read_link(folder.join("ns/net")).ok() != own_network {
                continue;
            }
            let found = sockets(&folder).find(|socket| listens(socket) && socket.local_addr().is_ok_and(&is_wanted));
            if let Some(listener) = found {
                return Ok(Self { folder, listener });
            }
        }
        Err(Error::failed("cannot get the API server's listening socket"))
    }

    /// Its connections to clients and to etcd.
    pub fn connections(&self) -> impl Iterator<Item = TcpStream> {
        sockets(&self.folder).filter(|socket| !listens(socket))
    }
}

fn listens(socket: &TcpStream) -> bool {
    socket_acceptconn(socket) == Ok(true)
}

/// Copies a process's IP sockets, one at a time since it may have thousands. It needs the right to trace that process.
fn sockets(process: &Path) -> impl Iterator<Item = TcpStream> {
    let number = |path: &Path| path.file_name()?.to_str()?.parse().ok();
    let handle = number(process).and_then(Pid::from_raw).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let copy = move |entry: fs::DirEntry| {
        let copied = pidfd_getfd(handle.as_ref()?, number(&entry.path())?, PidfdGetfdFlags::empty()).ok()?;
        Some(TcpStream::from(copied)).filter(|socket| socket.local_addr().is_ok())
    };
    fs::read_dir(process.join("fd")).into_iter().flatten().flatten().filter_map(copy)
}
