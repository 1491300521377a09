"""Rotate2Think for lm-evaluation-harness.

Every interpreter imports this package at start-up, for the plugin hook, so its names load on first use.
"""

from r2t_lmeval import plugin

__all__ = ["Completion", "R2TError", "Rotation", "embed", "fit", "generate", "load", "match_rows", "primed"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from r2t_lmeval.analysis.samples import load
    from r2t_lmeval.api import embed, fit, generate, primed
    from r2t_lmeval.engines.protocol import Completion
    from r2t_lmeval.errors import R2TError
    from r2t_lmeval.method.leave_out import match_rows
    from r2t_lmeval.method.rotation import Rotation

_MODULES = {
    **dict.fromkeys(("embed", "fit", "generate", "primed"), "api"),
    "Completion": "engines.protocol",
    "R2TError": "errors",
    "Rotation": "method.rotation",
    "load": "analysis.samples",
    "match_rows": "method.leave_out",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_MODULES[name]}", fromlist=[name]), name)


plugin.install()
