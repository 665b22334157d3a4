"""Crash your own code at every commit, in virtual time, and see what it does."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.testing.alone import Ran, run_alone
    from harness.testing.life import Mode, effect
    from harness.testing.loops import run_virtual
    from harness.testing.scripted import ScriptedModel
    from harness.testing.simulation import Simulation, simulate
    from harness.testing.sweep import every_crash
    from harness.testing.trial import Trial

__all__ = [
    "Mode",
    "Ran",
    "ScriptedModel",
    "Simulation",
    "Trial",
    "effect",
    "every_crash",
    "run_alone",
    "run_virtual",
    "simulate",
]

# Every pytest run imports this package for its plugin, so nothing loads until it is used.
_HOMES = {
    "Mode": "life",
    "Ran": "alone",
    "ScriptedModel": "scripted",
    "Simulation": "simulation",
    "Trial": "trial",
    "effect": "life",
    "every_crash": "sweep",
    "run_alone": "alone",
    "run_virtual": "loops",
    "simulate": "simulation",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from harness.extend import needs_extra

        with needs_extra("testing"):
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
