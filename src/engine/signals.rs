//! Turns the signals that would end the process into a request to stop at the next safe point, or ignores them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::error::{Context, Result};
use crate::report;

static STOP: AtomicBool = AtomicBool::new(false);
/// What to tell the operator in place of stopping.
static CANNOT_STOP: OnceLock<&str> = OnceLock::new();

/// The handler stays installed after the returned stream is dropped.
fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).context("cannot listen for signals")
}

/// Installs handlers that turn SIGINT and SIGTERM into a stop request. SIGHUP is ignored, so that a lost terminal does
/// not leave a run half done.
pub fn defer() -> Result<()> {
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    drop(listen(SignalKind::hangup())?);
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            STOP.store(true, Ordering::Relaxed);
            report::note(CANNOT_STOP.get().unwrap_or(&"Stopping at the next safe point."));
        }
    });
    Ok(())
}

/// After [`defer`], drops every stop request for the rest of the process, and answers each with `reply`. The terminal's
/// quit and suspend keys are ignored too. This is for work that has no safe point before its end.
pub fn ignore(reply: &'static str) -> Result<()> {
    CANNOT_STOP.get_or_init(|| reply);
    [SignalKind::quit(), SignalKind::from_raw(libc::SIGTSTP)].into_iter().try_for_each(|kind| listen(kind).map(drop))
}

pub fn stop_requested() -> bool {
    STOP.load(Ordering::Relaxed) && CANNOT_STOP.get().is_none()
}
