"""Score functions: traced into the plain data of _core/score, and evaluated from it by torch."""
