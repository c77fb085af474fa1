#!/usr/bin/env bash
# Installs te_attn into .venv and runs the tests. Arguments go to pytest.
source "$(dirname "$0")/environment.sh"

install_te_attn test
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} pytest --numprocesses=auto --maxprocesses=12 "$@"
if (($# == 0)); then pytest -m timing; fi
