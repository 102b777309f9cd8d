"""Static builds of earlier kubewinch releases, for compatibility tests and benchmarks."""

import os
import shutil
import tempfile
from pathlib import Path

from .layout import HOME
from .process import locked, once, run

FIRST_RELEASE = "61c4f4f"


def kubewinch_at(commit: str) -> Path:
    """Builds the commit from this repository's history, once, and returns the binary."""
    repository = Path(__file__).resolve().parents[2]

    def build(out: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            run("git", "clone", "--quiet", "--no-checkout", repository, folder)
            run("git", "-C", folder, "checkout", "--quiet", commit)
            # Sharing the target folder saves building the dependencies again.
            target = Path(os.environ.get("CARGO_TARGET_DIR", repository / "target")).resolve()
            run("env", f"CARGO_TARGET_DIR={target}", f"{folder}/scripts/release")
            shutil.copy(f"{folder}/dist/kubewinch", out)

    with locked(HOME / "locks/earlier"):
        return once(HOME / f"kubewinch-{commit}", build)
