"""Lets a test watch or spoil a backend's passes."""

from types import SimpleNamespace

from te_attn._torch.backends import PLANNERS
from te_attn._torch.selection import choices


def before_pass(monkeypatch, backend, direction, action):
    """Call `action(problem)` before each "forward" or "backward" of a backend, until the test ends.

    The plans that would still call it are then dropped by the fixture in conftest.py.
    """
    planner = PLANNERS[backend]

    def plan(problem, *rest):
        launch = planner(problem, *rest)

        def run(*tensors):
            action(problem)
            getattr(launch, direction)(*tensors)

        passes = {"forward": launch.forward, "backward": launch.backward, direction: run}
        return SimpleNamespace(**passes)

    monkeypatch.setitem(PLANNERS, backend, plan)
    choices.revise()
