"""What the target stops running or supporting is found on a real cluster."""

import base64
import gzip
import json

from bases import NEW
from driver import DRY_RUN, REFUSED, Lab
from test_checks import existing


def test_chart_that_excludes_the_target_stops_an_upgrade_and_a_roll(shared: Lab) -> None:
    chart = {"metadata": {"name": "ui", "version": "2.12.1", "kubeVersion": "< 1.34.0-0"}}
    release = base64.b64encode(gzip.compress(json.dumps({"chart": chart}).encode())).decode()
    labels = {"owner": "helm", "status": "deployed", "name": "ui"}
    metadata = {"name": "sh.helm.release.v1.ui.v1", "labels": labels}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
    with existing(shared, secret | {"stringData": {"release": release}}):
        for result in (shared.kubewinch(*DRY_RUN), shared.start_roll("--dry-run").wait()):
            error = result.failed(REFUSED, within=120)
            assert "default/ui has the chart ui-2.12.1" in error and f"excludes v{NEW}" in error
