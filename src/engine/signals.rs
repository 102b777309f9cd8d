//! Turns the signals that would end the process into a request to stop at the next safe point.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::signal::unix::{SignalKind, signal};

use crate::error::{Context, Result};
use crate::report;

static STOP: AtomicBool = AtomicBool::new(false);

/// Installs handlers that turn SIGINT and SIGTERM into a stop request. SIGHUP is ignored, so that a lost terminal does
/// not leave a run half done.
pub fn defer() -> Result<()> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    // A handler stays installed after its stream is dropped.
    drop(listen(SignalKind::hangup())?);
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            STOP.store(true, Ordering::Relaxed);
            report::note("Stopping at the next safe point.");
        }
    });
    Ok(())
}

pub fn stop_requested() -> bool {
    STOP.load(Ordering::Relaxed)
}
