//! Runs a kubeconfig's exec plugin, which prints a token or a client certificate. It has a deadline, and what it prints
//! on stdout is never shown.

use std::io::IsTerminal;
use std::process::Stdio;
use std::time::Duration;

use http::HeaderValue;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::Mutex;

use crate::error::{Context, Error, Result, within};
use crate::model::json::JsonExt;
use crate::redact;

const TIMEOUT: Duration = Duration::from_secs(30);
/// At a terminal, a plugin may ask for a password or a login in a browser.
const TERMINAL_TIMEOUT: Duration = Duration::from_secs(180);

pub struct ExecPlugin {
    /// The kubeconfig's `exec` section.
    settings: Value,
    /// The kubeconfig's `cluster` section, for `provideClusterInfo`.
    cluster: Value,
    /// The `status` of the last ExecCredential.
    credential: Mutex<Option<Value>>,
}

impl ExecPlugin {
    pub fn new(settings: Value, cluster: Value) -> Self {
        Self { settings, cluster, credential: Mutex::default() }
    }

    /// Returns the credential, and runs the plugin if there is none or it has expired.
    pub async fn credential(&self) -> Result<Value> {
        let mut cached = self.credential.lock().await;
        let has_expired =
            |status: &Value| status.text("/expirationTimestamp").parse().is_ok_and(|end| Timestamp::now() >= end);
        if let Some(status) = cached.as_ref().filter(|status| !has_expired(status)) {
            return Ok(status.clone());
        }
        let status = self.run().await.map_err(|error| {
            let hint = Some(self.settings.text("/installHint")).filter(|hint| !hint.is_empty());
            let error = error.within(format!("the kubeconfig's exec plugin {}", self.settings.text("/command")));
            error.hint(hint.unwrap_or("check that kubectl works with this kubeconfig"))
        })?;
        Ok(cached.insert(status).clone())
    }

    pub async fn authorization(&self) -> Result<Option<HeaderValue>> {
        let credential = self.credential().await?;
        let token = Some(credential.text("/token")).filter(|token| !token.is_empty());
        token.map(|token| HeaderValue::try_from(format!("Bearer {token}")).context("its token")).transpose()
    }

    /// Drops a credential that the server has rejected.
    pub async fn forget(&self) {
        *self.credential.lock().await = None;
    }

    async fn run(&self) -> Result<Value> {
        let settings = &self.settings;
        let has_terminal = std::io::stderr().is_terminal();
        let is_interactive = std::io::stdin().is_terminal() && settings["interactiveMode"] != "Never";
        let mut spec = json!({"interactive": is_interactive});
        if settings["provideClusterInfo"] == true {
            let extensions = self.cluster.items("/extensions");
            let own = extensions.iter().find(|one| one["name"] == "client.authentication.k8s.io/exec");
            spec["cluster"] = self.cluster.clone();
            spec.mapping(&["cluster"]).extend(own.map(|own| ("config".to_owned(), own["extension"].clone())));
        }
        let info = json!({"apiVersion": settings["apiVersion"], "kind": "ExecCredential", "spec": spec});
        let mut command = Command::new(settings.text("/command"));
        command
            .args(settings.items("/args").iter().map(|word| word.text("")))
            .envs(settings.items("/env").iter().map(|variable| (variable.text("/name"), variable.text("/value"))))
            .env("KUBERNETES_EXEC_INFO", info.to_string())
            .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(if has_terminal { Stdio::inherit() } else { Stdio::piped() })
            .kill_on_drop(true);
        let ended =
            async { command.spawn().context("cannot start it")?.wait_with_output().await.context("its output") };
        let output = within(if has_terminal { TERMINAL_TIMEOUT } else { TIMEOUT }, ended).await?;
        let printed: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        redact::remember(&printed);
        let status = &printed["status"];
        if !output.status.success() {
            let stderr = redact::output(&String::from_utf8_lossy(&output.stderr));
            let last_line = stderr.trim_end().lines().next_back().unwrap_or_default();
            return Err(Error::failed(format!("it failed ({}) {last_line}", output.status).trim_end()));
        }
        if status.text("/token").is_empty() && status.text("/clientKeyData").is_empty() {
            return Err(Error::failed("it printed no token and no client certificate"));
        }
        Ok(status.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_plugin_runs_again_only_once_its_token_has_expired_or_was_rejected() {
        for (year, is_kept) in [(2001, false), (2999, true)] {
            let status = format!(r#"\"token\":\"$$\",\"expirationTimestamp\":\"{year}-01-01T00:00:00Z\""#);
            let script = format!(r#"echo "{{\"status\":{{{status}}}}}""#);
            let plugin = ExecPlugin::new(json!({"command": "sh", "args": ["-c", script]}), Value::Null);
            let first = plugin.authorization().await.unwrap();
            assert_eq!(plugin.authorization().await.unwrap() == first, is_kept);
            plugin.forget().await;
            assert_ne!(plugin.authorization().await.unwrap(), first);
        }
    }
}
