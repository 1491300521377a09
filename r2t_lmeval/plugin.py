"""Makes lm-eval find `hf-r2t`, `vllm-r2t` and the r2t tasks: version 0.4.13 has no plugin discovery.

Importing the package calls `install`, and `r2t_lmeval.start` or `.pth` does that in every interpreter. So this module
imports nothing until lm-eval does, and a registration that fails is a warning, never an error.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

MODELS = {"hf-r2t": "r2t_lmeval.harness.model:R2TLM", "vllm-r2t": "r2t_lmeval.harness.vllm_model:VLLMR2T"}


def _register_models(_models: ModuleType) -> None:
    # Only after lm_eval.models has run: lm-eval loads its own models only into an empty registry.
    from lm_eval.api.registry import model_registry

    for name, target in MODELS.items():
        if name not in model_registry:
            model_registry.register(name, target=target)


def _register_tasks(index: ModuleType) -> None:
    from pathlib import Path

    from r2t_lmeval.files import shipped_folder

    build, built_in = index.TaskIndex.build, Path(str(index.__file__)).parent

    def build_with_ours(paths: Any, **options: Any) -> Any:
        paths = list(paths)
        if built_in in paths:
            paths.insert(paths.index(built_in) + 1, shipped_folder("tasks"))  # A later --include_path still wins.
        return build(paths, **options)

    index.TaskIndex.build = staticmethod(build_with_ours)


def _install_patches(_evaluator: ModuleType) -> None:
    __import__("r2t_lmeval.harness.patches")


_REGISTRATIONS = {
    "lm_eval.models": _register_models,
    "lm_eval.tasks._index": _register_tasks,
    "lm_eval.evaluator": _install_patches,
}


def _register(module: ModuleType) -> None:
    try:
        _REGISTRATIONS[module.__name__](module)
    except Exception as error:
        print(f"r2t-lmeval cannot register with this lm-eval ({error!r}). It needs 0.4.13.", file=sys.stderr)


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _REGISTRATIONS:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader = _RegisteringLoader(spec.loader)
        return spec


def install() -> None:
    if _Finder in sys.meta_path:
        return
    sys.meta_path.insert(0, _Finder)
    for name in _REGISTRATIONS:
        if name in sys.modules:  # A notebook may have imported lm-eval before this package was installed.
            _register(sys.modules[name])
