//! What the stand-in API server needs of its host: a port, a redirect and a watchdog.
//!
//! The redirect and the watchdog are transient systemd units, so they outlive a killed run but not a reboot.

use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::listener::ApiServerProcess;
use super::redirect::Redirect;
use super::{Disk, system};
use crate::error::{Context, Error, Result, within};
use crate::model::NodeAccess;

const REDIRECT_UNIT: &str = "kubewinch-stand-in-redirect.service";
const WATCHDOG_UNIT: &str = "kubewinch-stand-in-watchdog.service";
const OWNER: &str = "/run/kubewinch-stand-in.json";
const PORTS: std::ops::Range<u16> = 6444..6454;
const SYSTEMD_TIMEOUT: Duration = Duration::from_secs(30);
/// Less than the 10 s after which the API server closes a connection that has begun no TLS handshake.
const PROOF_TIMEOUT: Duration = Duration::from_secs(5);

/// Fails if the kernel cannot redirect a port. It changes nothing.
pub fn require_redirect(port: u16) -> Result<()> {
    Redirect::load(port).map(drop).context("the kernel refuses a BPF sk_lookup program, which needs Linux 5.9")
}

pub fn free_port() -> Option<u16> {
    PORTS.into_iter().find(|port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).is_ok())
}

/// The run that uses the stand-in.
#[derive(Serialize, Deserialize)]
pub struct Owner {
    pid: u32,
    pub node: NodeAccess,
}

impl Owner {
    pub fn load() -> Result<Option<Self>> {
        Disk::system().read(OWNER)?.map(|text| serde_json::from_str(&text).context(OWNER)).transpose()
    }

    pub fn is_alive(&self) -> bool {
        std::fs::read_link(format!("/proc/{}/exe", self.pid)).is_ok()
    }
}

/// Starts a unit that runs this binary in one of its `agent` roles.
async fn start_unit(unit: &str, property: &str, role: &str) -> Result<()> {
    if system::is_active(unit).await {
        return Ok(());
    }
    let binary = format!("/proc/{}/exe", std::process::id());
    let started = system::start_agent_unit(unit, &format!("--property={property}"), &binary, role).await;
    started.map_err(|error| error.hint(format!("see `journalctl -u {unit}`")))
}

async fn stop_unit(unit: &str) -> Result<()> {
    match system::run("systemctl", &["stop", unit], SYSTEMD_TIMEOUT).await {
        // Stopping a transient unit that has ended is an error to systemctl.
        Err(error) if system::is_busy(unit).await? => Err(error),
        _ => Ok(()),
    }
}

/// Makes this process the stand-in's owner. The watchdog takes over once it has ended.
pub async fn start_watchdog(node: &NodeAccess) -> Result<()> {
    let owner = Owner { pid: std::process::id(), node: node.clone() };
    Disk::system().write(OWNER, &serde_json::json!(owner).to_string(), 0o600)?;
    start_unit(WATCHDOG_UNIT, "Type=simple", "watch-stand-in").await
}

/// Must come last, since the caller may be the watchdog itself.
pub async fn stop_watchdog() -> Result<()> {
    Disk::system().remove(OWNER)?;
    stop_unit(WATCHDOG_UNIT).await
}

/// Returns once new connections go to the stand-in, or no longer do.
pub async fn set_redirect(is_on: bool) -> Result<()> {
    match is_on {
        true => start_unit(REDIRECT_UNIT, "Type=notify", "redirect").await,
        false => stop_unit(REDIRECT_UNIT).await,
    }
}

/// The main process of the redirect's unit. It ends with the stand-in's process, so that the unit can be started again
/// for the next one.
pub async fn hold_redirect(from: u16, to: SocketAddr) -> Result<()> {
    let ApiServerProcess { listener, folder } = ApiServerProcess::listening_on(|address| address == to)?;
    let attached = Redirect::load(from).and_then(|redirect| redirect.attach(listener));
    let _held = attached.context(format!("cannot redirect port {from}"))?;
    let systemd = std::env::var_os("NOTIFY_SOCKET").ok_or_else(|| Error::failed("this must run in a systemd unit"))?;
    UnixDatagram::unbound().and_then(|socket| socket.send_to(b"READY=1", systemd)).context("cannot notify systemd")?;
    while folder.exists() {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

/// Connects to `from`, and fails unless the API server that listens at `to` accepts that very connection.
pub async fn prove_redirect(from: SocketAddr, to: SocketAddr) -> Result<()> {
    let process = ApiServerProcess::listening_on(|address| address == to)?;
    let arrives = async {
        let connection = tokio::net::TcpStream::connect(from).await.context("cannot connect")?;
        let own = connection.local_addr().context("cannot connect")?;
        let is_own = |peer: SocketAddr| (peer.ip().to_canonical(), peer.port()) == (own.ip(), own.port());
        while !process.connections().any(|accepted| accepted.peer_addr().is_ok_and(is_own)) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    let outcome = within(PROOF_TIMEOUT, arrives).await;
    outcome.map_err(|error| error.within(format!("a connection to {from} did not reach the stand-in")))
}

/// Ends every connection of the API server at this address. It and its clients then connect again.
pub fn disconnect(listener: SocketAddr) {
    if let Ok(process) = ApiServerProcess::listening_on(|address| address == listener) {
        process.connections().for_each(|connection| drop(connection.shutdown(Shutdown::Both)));
    }
}
