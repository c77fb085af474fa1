"""Holds a backend to an independent float64 reference, through the public API alone.

check(Case(113, 203, mask_type="causal", window=(40, 0)), SM90)
"""

from harness.call import Call
from harness.case import Case, packed
from harness.data import make_data
from harness.verdict import check, failure, run

__all__ = ["Call", "Case", "check", "failure", "make_data", "packed", "run"]
