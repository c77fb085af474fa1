# Sourced by the other scripts. Makes .venv if it is not there, activates it, and defines
# `install_te_attn [extras]`, which compiles only what has changed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ ! -x .venv/bin/pip ]]; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and
    "te_attn needs Python 3.10 or later: set PYTHON to one.")'
  "$python" -m venv .venv
fi
source .venv/bin/activate

# PyPI's torch for Linux brings 3 GB of CUDA libraries, which a machine with no GPU can do without.
install_cpu_torch() {
  local torch=torch==2.13.0+cpu
  pip install --quiet "$torch" 2>/dev/null ||
    pip install --quiet "$torch" --index-url https://download.pytorch.org/whl/cpu ||
    echo "Found no CPU build of torch, so pip will take the usual one."
}

install_te_attn() {
  if ! pip show --quiet torch 2>/dev/null && ! nvidia-smi --list-gpus &>/dev/null; then
    echo "No NVIDIA GPU here: installing torch for the CPU."
    install_cpu_torch
  fi
  echo "Installing te_attn into .venv. A first build takes minutes; its log is .venv/install.log."
  pip install --verbose --editable ".${1:+[$1]}" 2>&1 | tee .venv/install.log |
    { grep --line-buffered -E '^ *(te_attn:|\[[0-9]+/[0-9]+\]|Downloading)' || true; } ||
    { tail -n 60 .venv/install.log >&2; return 1; }
}
