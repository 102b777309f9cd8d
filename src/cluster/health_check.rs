//! The operator's `--health-check`.

use std::time::Duration;

use async_trait::async_trait;

use crate::error::{Error, Result};
use crate::host::system;

#[async_trait(?Send)]
pub trait HealthCheck {
    /// `node` is the node that was just upgraded. It is empty for the check at the start of a roll.
    async fn run(&self, node: &str, timeout: Duration) -> Result<()>;
    /// Identifies the check. A saved plan stores a digest of this, and never the text, which may hold a secret.
    fn command(&self) -> &str;
}

pub struct ShellCommand(pub String);

#[async_trait(?Send)]
impl HealthCheck for ShellCommand {
    async fn run(&self, node: &str, timeout: Duration) -> Result<()> {
        let mut command = tokio::process::Command::new("sh");
        command.args(["-c", &self.0]).env("KUBEWINCH_NODE", node);
        let outcome = system::output_of(command, "the health check", timeout).await;
        // The output goes on a line of its own, which keeps it out of Events and the roll's record.
        outcome.map(drop).map_err(|error| Error::failed(error.cause.replacen(") ", ")\n  ", 1)))
    }

    fn command(&self) -> &str {
        &self.0
    }
}
