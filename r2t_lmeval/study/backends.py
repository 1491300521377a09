"""The two ways to run a checkpoint: on transformers, or on vLLM, which is imported only when it is chosen."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from r2t_lmeval.engines.devices import warn_of_unusable_gpu
from r2t_lmeval.harness.arguments import engine_options, location, read_config
from r2t_lmeval.harness.model import R2TLM
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.study.options import RunOptions


@dataclass(frozen=True)
class Checkpoint:
    """One whose arguments have been checked, and whose weights have not been read."""

    config: PreTrainedConfig
    location: dict[str, object]  # The arguments with which transformers finds its files.
    load: Callable[[], AbstractContextManager[PrimedLM]]  # Unprimed.


def open_checkpoint(name: str, options: RunOptions) -> Checkpoint:
    arguments = options.model_args | options.hardware | {"rotation": None}
    return _on_vllm(name, arguments) if options.backend == "vllm" else _on_transformers(name, arguments)


def _on_transformers(name: str, arguments: dict[str, object]) -> Checkpoint:
    config = read_config(name, arguments)
    engine_options(arguments)
    warn_of_unusable_gpu()

    @contextmanager
    def load() -> Iterator[PrimedLM]:
        yield R2TLM(name, **arguments)
        if torch.cuda.is_available():
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    return Checkpoint(config, location(arguments), load)


def _on_vllm(name: str, arguments: dict[str, object]) -> Checkpoint:
    from r2t_lmeval.harness.vllm_arguments import check_vllm_arguments

    checked = check_vllm_arguments(name, arguments)

    def load() -> AbstractContextManager[PrimedLM]:
        from r2t_lmeval.harness.vllm_model import VLLMR2T

        return closing(VLLMR2T(name, **arguments))

    return Checkpoint(checked.config, checked.location, load)
