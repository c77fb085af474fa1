"""Compiles flash's rarer kernels when they are first used."""
