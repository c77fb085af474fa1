#!/usr/bin/env bash
# Installs te_attn into .venv and trains a small GPT on each backend. Arguments go to the example.
source "$(dirname "$0")/environment.sh"

install_te_attn
pip install --quiet numpy  # torch warns without it
python docs/examples/train_gpt.py "$@"
