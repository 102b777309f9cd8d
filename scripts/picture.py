"""Runs one upgrade in tmux and draws the screen as an SVG."""

import html
import re
import shlex
import sys
from pathlib import Path

from bench import NEW, SCENARIOS
from kubelab.cluster import Cluster
from kubelab.process import run, wait_for

COLUMNS, CELL, LINE = 100, 8.4, 18
COLOURS = {"31": "#f47067", "32": "#57ab5a", "33": "#c69026", "36": "#39c5cf", "2": "#909dab"}


def screen(cluster: Cluster, line: str) -> str:
    tmux = ("tmux", "-u", "-S", cluster.state / "tmux")
    on_node = shlex.join(cluster.exec_argv("--tty", "--env=TERM=xterm", "cp1", *line.split()))
    run(*tmux, "new", "-d", "-x", COLUMNS, "-y", 60, f"{on_node}; echo END; sleep 60")
    try:
        wait_for("the upgrade's end", lambda: "END" in run(*tmux, "capture-pane", "-p"))
        return f"\x1b[2m#\x1b[0m {line}\n" + run(*tmux, "capture-pane", "-pe").split("END")[0]
    finally:
        run(*tmux, "kill-server")


def draw(text: str) -> str:
    rows, colour, bold = [], "", False
    for number, line in enumerate(text.rstrip().splitlines(), start=1):
        spans = ""
        for codes, words in re.findall(r"(?:\x1b\[([\d;]*)m)?([^\x1b]*)", line):
            for code in filter(None, codes.split(";")):
                colour = "" if code in ("0", "39") else COLOURS.get(code, colour)
                bold = code == "1" or (bold and code != "0")
            look = (f' fill="{colour}"' if colour else "") + ' font-weight="bold"' * bold
            spans += f"<tspan{look}>{html.escape(words)}</tspan>" if words else ""
        rows.append(f'<text x="14" y="{8 + number * LINE}" xml:space="preserve">{spans}</text>')
    size = f'width="{COLUMNS * CELL + 28:.0f}" height="{len(rows) * LINE + 24}"'
    font = 'font-family="monospace" font-size="14" fill="#cdd9e5"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, f'<rect {size} rx="6" fill="#22272e"/>', *rows, "</svg>\n"])


def main() -> None:
    cluster = Cluster("picture")
    try:
        SCENARIOS["single"].start(cluster)
        cluster.install(Path(sys.argv[1]), "kubewinch")
        shown = screen(cluster, f"kubewinch upgrade apply v{NEW} --yes")
        Path("docs/upgrade.svg").write_text(draw(shown))
    finally:
        cluster.down()


if __name__ == "__main__":
    main()
