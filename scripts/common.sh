# shellcheck shell=bash
# Sourced by the other scripts: moves to the repository's root and installs tools on demand.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

die() {
  echo "error: $*" >&2
  exit 1
}

step() {
  printf '\n==> %s\n' "$*" >&2
}

is_root() {
  [ "$(id -u)" = 0 ]
}

need_packages() {
  local package missing=()
  for package; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
      missing+=("$package")
  done
  [ ${#missing[@]} = 0 ] && return
  is_root || die "install these Debian packages first: ${missing[*]}"
  step "Installing ${missing[*]}"
  apt-get update -qq >&2
  DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}" >&2
}

need_rust() {
  PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  command -v cargo >/dev/null || die "cargo is missing; install Rust 1.95 or later with rustup"
  command -v cc >/dev/null || need_packages gcc libc6-dev
}

need_python() {
  command -v python3 >/dev/null || need_packages python3
}

# Puts a virtual environment with scripts/requirements.txt first on PATH.
need_python_tools() {
  local venv
  venv=${XDG_CACHE_HOME:-$HOME/.cache}/kubewinch/venv-$(sha256sum <scripts/requirements.txt | cut -c-12)
  if [ ! -e "$venv/complete" ]; then
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv
    step "Installing Python tools in $venv"
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install -q --disable-pip-version-check -r scripts/requirements.txt >&2
    touch "$venv/complete"
  fi
  PATH=$venv/bin:$PATH
}
