"""What the target stops running or supporting is found on a real cluster."""

import base64
import gzip
import json

from bases import NEW
from driver import DRY_RUN, REFUSED, Lab
from test_checks import existing, found


def test_chart_that_excludes_the_target_stops_an_upgrade_and_a_roll(shared: Lab) -> None:
    chart = {"metadata": {"name": "ui", "version": "2.12.1", "kubeVersion": "< 1.34.0-0"}}
    release = base64.b64encode(gzip.compress(json.dumps({"chart": chart}).encode())).decode()
    labels = {"owner": "helm", "status": "deployed", "name": "ui"}
    metadata = {"name": "sh.helm.release.v1.ui.v1", "labels": labels}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
    with existing(shared, secret | {"stringData": {"release": release}}):
        for result in (shared.kubewinch(*DRY_RUN), shared.start_roll("--dry-run").wait()):
            error = result.failed(REFUSED, within=120)
            assert "default/ui has the chart ui-2.12.1" in error
            assert f"excludes v{NEW}" in error


def test_git_repo_volumes_are_found_in_a_pod_and_a_cron_job(shared: Lab) -> None:
    """Neither ever runs: the pod waits for a scheduling gate, and the CronJob is suspended."""
    pod = {
        "restartPolicy": "Never",
        "schedulingGates": [{"name": "never"}],
        "containers": [{"name": "a", "image": "busybox:1"}],
        "volumes": [{"name": "source", "gitRepo": {"repository": "/nowhere"}}],
    }
    job = {"spec": {"template": {"spec": pod}}}
    cron = {"schedule": "@daily", "suspend": True, "jobTemplate": job}
    with existing(
        shared,
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare"}, "spec": pod},
        {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "cron"}, "spec": cron},
    ):
        message = found(shared, "GitRepoVolumes", "warning", "1.36.3")
        assert "CronJob default/cron, Pod default/bare;" in message
        assert found(shared, "GitRepoVolumes", "unchecked", "1.36.3") == ""
