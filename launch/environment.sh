# Sourced by the other scripts. `prepare EXTRAS [PIP OPTIONS]` sets $python to one that has this checkout installed.
#
# TFDIST_PYTHON  a Python that has tfdist already; nothing is installed
# TFDIST_VENV    where the virtual environment goes (default: .venv in the checkout)
# PYTHON         the interpreter that makes it (default: python3)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

prepare() {
  if [ -n "${TFDIST_PYTHON:-}" ]; then
    python=$TFDIST_PYTHON
    return
  fi
  local venv=${TFDIST_VENV:-$root/.venv} base=${PYTHON:-python3} wanted
  local stamp="$venv/installed-$1"
  python=$venv/bin/python
  wanted="$root $(cksum <"$root/setup.cfg")"
  [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
  if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
    echo "Error: tfdist needs Python 3.10 or later; install it, or point PYTHON at it." >&2
    exit 2
  fi
  mkdir -p "$venv"
  (
    # Tasks that start together on a fresh machine take turns.
    if command -v flock >/dev/null; then flock --timeout 1800 9; fi
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && exit
    echo "Installing tfdist into $venv. This takes a few minutes, once." >&2
    [ -x "$venv/bin/pip" ] || "$base" -m venv "$venv"
    "$python" -m pip install --quiet --disable-pip-version-check "${@:2}" --editable "${root}[$1]" >&2
    echo "$wanted" >"$stamp"
  ) 9>"$venv/lock"
}
