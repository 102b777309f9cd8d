"""`upgrade cluster`: shared SSH connections, and the operator's ssh configuration."""

import signal
import subprocess

from driver import Lab
from kubelab.layout import address
from kubelab.process import attempt, wait_for
from kubelab.workstation import ssh_config


def logins(lab: Lab) -> int:
    return lab.on("w1", "journalctl", "--no-pager", "-u", "ssh").count("Accepted publickey")


def has_connections(lab: Lab) -> bool:
    return attempt("pgrep", "-f", f"^ssh .*-F {ssh_config(lab)} ").returncode == 0


def test_one_login_serves_all_calls_and_ends_with_a_killed_roll(shared: Lab) -> None:
    before = logins(shared)
    shared.start_roll("--dry-run").wait().succeeded()
    assert logins(shared) == before + 1
    wait_for("the connections to end", lambda: not has_connections(shared), 10)

    run = shared.start_roll("--dry-run")
    run.run_until(lambda: logins(shared) == before + 2)
    assert has_connections(shared)
    run.send(signal.SIGKILL)
    run.wait()
    wait_for("the connections to end", lambda: not has_connections(shared), 30)
    shared.stop_sharing()


def test_sshd_that_allows_one_session_gets_a_login_for_each_call(fresh: Lab) -> None:
    fresh.write("/etc/ssh/sshd_config.d/sessions.conf", "MaxSessions 1\n", "w1")
    fresh.on("w1", "systemctl", "restart", "ssh")
    before = logins(fresh)
    assert "mux" not in fresh.start_roll("--dry-run").wait().succeeded().output
    assert logins(fresh) > before + 1


def test_operators_own_master_is_used_where_no_other_login_works(shared: Lab) -> None:
    config = shared.state / "config_with_master"
    config.write_text(f"ControlPath {shared.state}/%h\nInclude {ssh_config(shared)}")
    argv = shared.net_argv("ssh", "-F", config, "-M", address("w1"), "cat")
    with subprocess.Popen(argv, stdin=subprocess.PIPE):
        wait_for("the master", (shared.state / address("w1")).exists, 20)
        with shared.temporarily("/root/.ssh/authorized_keys", "", "w1"):
            shared.start_roll("--dry-run", f"--ssh-config={config}").wait().succeeded()


def test_settings_for_interactive_logins_change_nothing(shared: Lab) -> None:
    config, trace = shared.state / "interactive_config", shared.state / "local_command_ran"
    settings = (
        *("IgnoreUnknown UseKeychain", "UseKeychain yes", "RemoteCommand tmux attach"),
        *("RequestTTY force", "SessionType none", "StdinNull yes", "ForkAfterAuthentication yes"),
        *("PermitLocalCommand yes", f"LocalCommand touch {trace}", "LogLevel DEBUG3"),
        *("ExitOnForwardFailure yes", "RemoteForward 22 127.0.0.1:1"),
    )
    config.write_text("\n".join((*settings, f"Include {ssh_config(shared)}")))
    result = shared.start_roll("--dry-run", f"--ssh-config={config}").wait().succeeded()
    assert "NodeAccess" not in result.output
    assert not trace.exists()
