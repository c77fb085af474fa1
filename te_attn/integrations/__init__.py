"""Adapters for other libraries' callers. Import the one you need: each loads its own library."""
