"""A machine or a link that is slow but makes progress is waited for."""

from bases import NEW
from driver import APPLY, Lab
from faults import far_workstation
from kubelab.layout import API_PORT, GATEWAY
from kubelab.process import run


def test_upgrade_on_a_fifth_of_a_core(fresh: Lab) -> None:
    run(*fresh.runc_argv("update", "--cpu-period=100000", "--cpu-quota=20000", "cp1"))
    upgrade = fresh.spawn("cp1", "kubewinch", *APPLY)
    upgrade.wait(limit_s=900).succeeded()
    assert fresh.served_version() == f"v{NEW}"
    run(*fresh.runc_argv("update", "--cpu-quota=-1", "cp1"))
    fresh.settle()
    fresh.assert_runs(NEW)


def test_roll_over_a_link_with_300_ms_of_delay_each_way(fresh: Lab) -> None:
    with far_workstation(fresh, delay_ms=300) as far:
        timing = ("-sko", "/dev/null", "--max-time", 20, "-w", "%{time_connect}")
        assert float(run(*far, "curl", *timing, f"https://{GATEWAY}:{API_PORT}/version")) >= 0.6
        fresh.start_roll(before=far).wait(limit_s=900).succeeded()
    assert (fresh.kubelets(), fresh.marks()) == ({"cp1": NEW, "w1": NEW}, {})
