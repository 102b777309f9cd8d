"""Helpers to run commands, poll for conditions and build things once."""

import fcntl
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


class LabError(Exception):
    """A failure that is shown to the user as a message, without a traceback."""


class MissingPartError(LabError):
    """Binaries that only the caller can supply are absent, so a test that needs them is skipped."""


def attempt(
    *argv: object, stdin: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in argv]
    return subprocess.run(words, input=stdin, env=env, text=True, capture_output=True, check=False)


def run(*argv: object, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    done = attempt(*argv, stdin=stdin, env=env)
    if done.returncode:
        raise LabError(f"{' '.join(done.args)}\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def wait_for(what: str, holds: Callable[[], object], seconds: float = 240) -> None:
    """Polls until `holds` returns a true value. A LabError from it counts as false."""
    deadline = time.monotonic() + seconds
    while True:
        last = ""
        try:
            if holds():
                return
        except LabError as error:
            last = f": {error}"
        if time.monotonic() > deadline:
            raise LabError(f"gave up after {seconds} s waiting for {what}{last}")
        time.sleep(0.3)


def remove(path: Path) -> None:
    run("rm", "-rf", "--one-file-system", path)


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """Keeps two runs from building the same thing at once."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def once(target: Path, build: Callable[[Path], object]) -> Path:
    """Builds `target` unless it exists. A final rename keeps a partial build from being used."""
    if not target.exists():
        partial = target.with_name(target.name + ".partial")
        remove(partial)
        partial.parent.mkdir(parents=True, exist_ok=True)
        build(partial)
        partial.rename(target)
    return target
