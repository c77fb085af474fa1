"""Chooses a backend, as a pure function of a problem, a device and the settings."""
