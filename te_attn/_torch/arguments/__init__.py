"""Checks and normalises Transformer Engine's arguments, before anything is launched."""
