"""Fails if a crate that is built into kubewinch has no permissive licence."""

import re
import subprocess
import sys

ALLOWED = {
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "CDLA-Permissive-2.0",
    "ISC",
    "MIT",
    "MIT-0",
    "Unicode-3.0",
    "Zlib",
}


def is_allowed(expression: str) -> bool:
    """Evaluates an SPDX expression, innermost brackets first."""
    while inner := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(inner[0], "MIT" if is_allowed(inner[1]) else "other")
    choices = re.split(r" OR |/", expression)
    return any({name.strip() for name in choice.split(" AND ")} <= ALLOWED for choice in choices)


def main() -> None:
    tree = ("cargo", "tree", "--locked", "--edges=normal", "--prefix=none", "--format={l}|{p}")
    crates = {
        line.removesuffix(" (*)") for line in subprocess.check_output(tree, text=True).splitlines()
    }
    if refused := sorted(crate for crate in crates if not is_allowed(crate.split("|")[0])):
        sys.exit("These licences are not allowed:\n" + "\n".join(refused))
    print(f"{len(crates)} crates, all permissively licensed")


if __name__ == "__main__":
    main()
