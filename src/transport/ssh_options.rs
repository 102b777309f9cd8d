//! The ssh options that override an operator's configuration, where that is meant for interactive logins.

use std::process::Stdio;

use futures::future::join_all;

use super::ssh_masters::NewCommand;

/// Options that every client knows. They disable prompts, which nobody could answer, detect a dead connection, and keep
/// ssh's own output to what explains a failure.
const ALWAYS: [&str; 10] = [
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
    "RequestTTY=no",
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "LogLevel=INFO",
    "VisualHostKey=no",
];
/// Options of OpenSSH 7.6 and later that would replace the command, drop its input, or end it early. An older client
/// rejects them. `IgnoreUnknown` is no way round that, because ours would replace the operator's own.
const IF_KNOWN: [&str; 5] =
    ["RemoteCommand=none", "SessionType=default", "StdinNull=no", "ForkAfterAuthentication=no", "ChannelTimeout=none"];

/// Returns the `-o` arguments that this client accepts. `-G` only prints the settings, and connects to nothing.
pub async fn overrides(bare_ssh: NewCommand<'_>) -> Vec<&'static str> {
    let if_known = async |option: &'static str| {
        let mut probe = bare_ssh();
        probe.args(["-o", option, "-F", "/dev/null", "-G", "localhost"]).stdin(Stdio::null()).kill_on_drop(true);
        probe.output().await.is_ok_and(|output| output.status.success()).then_some(option)
    };
    let known = join_all(IF_KNOWN.map(if_known)).await.into_iter().flatten();
    ALWAYS.into_iter().chain(known).flat_map(|option| ["-o", option]).collect()
}

#[cfg(test)]
mod tests {
    use tokio::process::Command;

    use super::*;

    #[tokio::test]
    async fn settings_for_interactive_logins_do_not_reach_a_command() {
        let config = tempfile::NamedTempFile::new().unwrap();
        let settings = "IgnoreUnknown UseKeychain,SessionType,StdinNull,ForkAfterAuthentication\nUseKeychain yes\n\
             RemoteCommand tmux attach\nRequestTTY force\nSessionType none\nStdinNull yes\nForkAfterAuthentication yes\n\
             PermitLocalCommand yes\nLocalForward 8080 localhost:80\nLogLevel QUIET\nUser me\n";
        std::fs::write(&config, settings).unwrap();
        let mut ssh = Command::new("ssh");
        ssh.args(overrides(&|| Command::new("ssh")).await).arg("-F").arg(config.path()).args([
            "-G",
            "localhost",
            "true",
        ]);
        let output = ssh.output().await.unwrap();
        let in_effect = String::from_utf8(output.stdout).unwrap();
        assert!(in_effect.contains("user me\n"), "{}", String::from_utf8_lossy(&output.stderr));
        for setting in settings.to_lowercase().lines().filter(|line| !line.starts_with("user")) {
            assert!(
                !in_effect.to_lowercase().lines().any(|line| line == setting && !line.starts_with("ignore")),
                "{setting}"
            );
        }
        assert!(!in_effect.contains("localforward"), "{in_effect}");
    }

    #[tokio::test]
    async fn an_old_client_gets_no_option_that_it_rejects() {
        let openssh_8_0 = || {
            let mut command = Command::new("sh");
            command.args(["-c", "[ $2 = RemoteCommand=none ] || exit 255", "ssh"]);
            command
        };
        let options = overrides(&openssh_8_0).await;
        assert!(options.contains(&"RemoteCommand=none") && options.contains(&"BatchMode=yes"));
        assert!(!options.iter().any(|option| option.starts_with("SessionType") || option.starts_with("StdinNull")));
    }
}
