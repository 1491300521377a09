"""The engine of `hf-r2t`: the paged engine wherever it applies, and transformers' `generate` elsewhere."""

import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.cpu import gains_from_float32, has_bfloat16_products, in_bfloat16, in_float32, pack_for
from r2t_lmeval.engines.devices import describe_device, is_before_ampere, warn_of_slow_dtype
from r2t_lmeval.engines.generate import GenerateEngine
from r2t_lmeval.engines.identity import ModelInfo, change_stamp
from r2t_lmeval.engines.paged.cache import Unsupported
from r2t_lmeval.engines.paged.engine import MAX_DRAFT_TOKENS, PagedEngine, States
from r2t_lmeval.engines.protocol import Activity, Context, Listener, ProbeScore, Request
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.engines.transformers_engine import LoadedModel, TransformersEngine
from r2t_lmeval.errors import R2TError, check_choice, check_count

logger = logging.getLogger(__name__)

AUTO_GENERATE_BATCH = 32
ENGINES = ("auto", "paged", "generate")
LONG_JOB_TOKENS = 100_000


@dataclass(frozen=True)
class EngineOptions:
    engine: str = "auto"
    draft_tokens: int | str = "auto"
    cache_tokens: int | None = None
    max_sequences: int | None = None  # A cap on the paged engine's batch.
    generate_batch: int | None = None  # The generate engine's batch, halved whenever memory runs out.
    autocast: torch.dtype | None = None
    keep_dtype: bool = False  # The user named one.

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)
        if isinstance(self.draft_tokens, str):
            check_choice("draft_tokens", self.draft_tokens, ("auto", "adaptive"))
        else:
            check_count("draft_tokens", self.draft_tokens, 0, MAX_DRAFT_TOKENS)
        if self.cache_tokens is not None:
            check_count("cache_tokens", self.cache_tokens, 1)
        if self.engine == "generate" and self.needs_paged:
            raise R2TError("draft_tokens and cache_tokens belong to the paged engine. Drop them, or engine=generate.")

    @property
    def needs_paged(self) -> bool:
        return self.engine == "paged" or self.draft_tokens not in ("auto", 0) or self.cache_tokens is not None


class AutoEngine:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        options: EngineOptions,
        location: Mapping[str, object] | None = None,
    ) -> None:
        self._model = model
        self._vocabulary = Vocabulary(tokenizer)
        self._options = options
        self._location = location
        self._logged: set[tuple[str, str]] = set()
        self._stamp: object = None
        warn_of_slow_dtype(model)

    def model_info(self) -> ModelInfo:
        """If the model has changed, as by training, this also drops whatever was made from its weights."""
        stamp = change_stamp(self._model)
        if stamp != self._stamp:
            self._stamp = stamp
            for name in ("_info", "_computes_in_float32", "_loaded", "_paged", "_generate"):
                vars(self).pop(name, None)
        return self._info

    def complete(self, requests: Sequence[Request], listener: Listener, activity: Activity) -> None:
        groups: dict[str, States] = {}
        # Those that the paged engine may refuse go first, so that an error comes before any long work.
        for request in sorted(requests, key=lambda request: not request.extras):
            state = SequenceState(request, self._vocabulary)
            if state.finish_reason:  # Its own tokens end it.
                listener.finish(request, state.completion())
            else:
                kind = digest(request.sampling, request.extras, request.rules.end_tokens)
                groups.setdefault(kind, {})[request] = state
        pack_for(self._loaded.model, requests)
        for states in groups.values():
            self._complete_group(states, listener, activity)

    def embed(self, contexts: Sequence[Context], spans: Sequence[range], listener: Listener) -> list[np.ndarray]:
        return self._first_choice().embed(contexts, spans, listener)

    def score(
        self, contexts: Sequence[Context], continuations: Sequence[Sequence[int]], listener: Listener
    ) -> list[ProbeScore]:
        return self._first_choice().score(contexts, continuations, listener)

    def _first_choice(self) -> TransformersEngine:
        try:
            return self._paged
        except Unsupported:
            return self._generate

    def _complete_group(self, states: States, listener: Listener, activity: Activity) -> None:
        """Whatever the paged engine leaves unfinished, `generate` continues from its tokens."""
        try:
            self._paged.complete(states, listener, activity.counters)
            self._note("paged", "it supports this model and these settings", activity)
            reason = "some sequences outgrew the paged engine's cache"
        except Unsupported as refusal:
            reason = f"the paged engine does not apply: {refusal}"
            if self._options.needs_paged:
                raise R2TError(
                    f"engine=paged, draft_tokens or cache_tokens was given, but {reason}. Drop that argument."
                ) from refusal
        states = {request: state for request, state in states.items() if not state.finish_reason}
        if not states:
            return
        is_long = sum(request.rules.budget - len(state.tokens) for request, state in states.items()) >= LONG_JOB_TOKENS
        advice = " For a job of this size, --model vllm-r2t is the faster way." if is_long and self._on_gpu else ""
        self._note("generate", reason, activity, advice)
        self._generate.complete(states, listener)

    @property
    def _on_gpu(self) -> bool:
        return self._model.device.type == "cuda"

    @cached_property
    def _computes_in_float32(self) -> bool:
        return not self._options.keep_dtype and not self._options.autocast and gains_from_float32(self._model)

    @cached_property
    def _info(self) -> ModelInfo:
        autocast = self._options.autocast
        return ModelInfo(
            self._model,
            self._location,
            device=describe_device(self._model.device),
            compute_dtype=torch.float32 if self._computes_in_float32 else autocast,
            # 0.1 computed in the checkpoint's own dtype, and its answers still serve a run that names none.
            cache_variants=("float32 arithmetic", None) if self._computes_in_float32 else (autocast,),
        )

    @cached_property
    def _loaded(self) -> LoadedModel:
        model = self._model
        if self._computes_in_float32:
            model = in_float32(model)
        # A model with code of the user's may change unseen, and would have to be packed again for every call.
        elif has_bfloat16_products(model) and not self._options.autocast and not self._info.custom_code:
            model = in_bfloat16(model)
        return LoadedModel(model, self._vocabulary, self._options.autocast)

    @cached_property
    def _paged(self) -> PagedEngine:
        if self._options.engine == "generate":
            raise Unsupported("engine=generate was asked for")
        if self._options.autocast:
            raise Unsupported("it does not run under mixed_precision_dtype")
        drafts = self._options.draft_tokens
        if drafts == "auto" and (getattr(self._model, "is_quantized", False) or is_before_ampere(self._model.device)):
            drafts = 0  # Each further row of a product costs much there.
        return PagedEngine(
            self._loaded,
            max_sequences=self._options.max_sequences,
            draft_tokens=None if isinstance(drafts, str) else drafts,
            cache_tokens=self._options.cache_tokens,
        )

    @cached_property
    def _generate(self) -> GenerateEngine:
        return GenerateEngine(
            self._loaded, self._options.generate_batch or (AUTO_GENERATE_BATCH if self._on_gpu else 1)
        )

    def _note(self, engine: str, reason: str, activity: Activity, advice: str = "") -> None:
        activity.engines[engine] = reason
        if (engine, reason) not in self._logged:
            self._logged.add((engine, reason))
            is_fallback = self._options.engine == "auto" and engine == "generate"
            level = logging.WARNING if is_fallback else logging.INFO
            with tqdm.external_write_mode(sys.stderr):
                logger.log(level, "Engine: %s, as %s.%s", engine, reason, advice)
