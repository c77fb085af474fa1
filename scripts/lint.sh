#!/usr/bin/env bash
# Installs te_attn into .venv and checks the formatting, the lint rules and the types.
source "$(dirname "$0")/environment.sh"

install_te_attn lint
ruff check
ruff format --check
mypy
git ls-files -z '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror
