"""Rotate2Think for lm-evaluation-harness.

Every interpreter imports this package at start-up, for the plugin hook, so its names load on first use.
"""

from r2t_lmeval import plugin

__all__ = ["Completion", "R2TError", "Rotation", "fit", "generate", "primed"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from r2t_lmeval.api.fitting import fit
    from r2t_lmeval.api.generating import generate, primed
    from r2t_lmeval.engines.protocol import Completion
    from r2t_lmeval.errors import R2TError
    from r2t_lmeval.method.rotation import Rotation

_MODULES = {
    "Completion": "engines.protocol",
    "R2TError": "errors",
    "Rotation": "method.rotation",
    "fit": "api.fitting",
    "generate": "api.generating",
    "primed": "api.generating",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_MODULES[name]}", fromlist=[name]), name)


plugin.install()
