"""After any interruption, the API recovers by itself and the same command finishes the upgrade."""

import signal

import pytest

from bases import NEW
from driver import APPLY, NO_STAND_IN, REFUSED, Lab
from interruptions import (
    API_SERVER,
    CONTROLLERS,
    FINISHING,
    PREPARING,
    SWAPPING,
    apply_until,
    change_of,
    draw,
    finish,
    wait_until_serving,
)
from oracle import Oracle


@pytest.mark.parametrize("seed", range(5))
def test_sigkill_in_every_stage(kubeadm: Oracle, fresh: Lab, seed: int) -> None:
    for moment in draw(fresh, f"kill {seed}", PREPARING, SWAPPING, CONTROLLERS, FINISHING):
        run = apply_until(fresh, *moment, NO_STAND_IN)
        run.send(signal.SIGKILL)
        assert run.wait().status == 128 + signal.SIGKILL
        assert fresh.run_state() == "interrupted"
        wait_until_serving(fresh)
    finish(fresh, kubeadm)


@pytest.mark.parametrize("seed", range(3))
def test_power_cut_while_pods_are_swapped(kubeadm: Oracle, fresh: Lab, seed: int) -> None:
    for moment in draw(fresh, f"halt {seed}", SWAPPING, CONTROLLERS):
        run = apply_until(fresh, *moment, NO_STAND_IN)
        fresh.halt("cp1")
        assert run.wait().status != 0
        fresh.boot("cp1")
        assert fresh.run_state() == "interrupted"
        wait_until_serving(fresh)
    finish(fresh, kubeadm)


def test_ctrl_c_stops_at_a_safe_point(kubeadm: Oracle, fresh: Lab) -> None:
    run = apply_until(fresh, change_of(fresh, API_SERVER))
    run.send(signal.SIGINT)
    result = run.wait()
    assert result.status != 0
    assert "hint: " in result.stderr
    wait_until_serving(fresh, 5)
    assert fresh.run_state() == "interrupted"
    finish(fresh, kubeadm)


def test_sighup_does_not_stop_a_swap(kubeadm: Oracle, fresh: Lab) -> None:
    run = apply_until(fresh, change_of(fresh, API_SERVER))
    run.send(signal.SIGHUP)
    run.wait()
    assert fresh.served_version() == f"v{NEW}"
    finish(fresh, kubeadm)


def test_closed_pipe_does_not_stop_a_swap(kubeadm: Oracle, fresh: Lab) -> None:
    reader = f"until grep -q v{NEW} {API_SERVER}; do sleep 0.05; done"
    pipeline = f"kubewinch {' '.join(APPLY)} 2>&1 | timeout 120 sh -c '{reader}'"
    fresh.spawn("cp1", "sh", "-c", pipeline).wait().succeeded()
    assert fresh.served_version() == f"v{NEW}"
    finish(fresh, kubeadm)


def test_concurrent_second_run_is_refused(fresh: Lab) -> None:
    first = apply_until(fresh, change_of(fresh, API_SERVER))
    holder = fresh.on("cp1", "pidof", "kubewinch").strip()
    second = fresh.kubewinch(*APPLY)
    state = fresh.run_state()
    first.wait().succeeded()
    assert holder in second.failed(REFUSED)
    assert state == "running"
    fresh.assert_runs(NEW)
