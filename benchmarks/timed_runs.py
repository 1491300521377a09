"""Single runs of our engines and of stock `hf`, for the GPU benchmark. A run that is not what it claims fails."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.workloads import make_requests
from r2t_lmeval.engines.auto import AutoEngine, EngineOptions
from r2t_lmeval.engines.delimiters import THINK_TAGS
from r2t_lmeval.engines.paged import engine as paged_engine
from r2t_lmeval.engines.paged.drafting import Drafts
from r2t_lmeval.engines.paged.stepper import EagerRunner, GraphRunner, PendingResult
from r2t_lmeval.engines.protocol import Activity, Completion, Context, Listener, Primer, Request, StopRules
from r2t_lmeval.engines.settings import Sampling


class InvalidRun(Exception):
    """A run did not do what it was meant to, so it gives no figure."""


@dataclass(frozen=True)
class Run:
    seconds: float  # Without the next.
    compile_seconds: float  # The self-check, compiling and capturing.
    tokens_per_step: float
    preempted: int
    tokens: list[list[int]]


class _Collector(Listener):
    def __init__(self) -> None:
        self.tokens: dict[Request, list[int]] = {}

    def finish(self, request: Request, completion: Completion) -> None:
        self.tokens[request] = completion.tokens


def primed_requests(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, lengths: Sequence[int], sampling: Sampling
) -> list[Request]:
    """Stock's prompts, each followed by a think block that holds a random vector."""
    opener, closer = (
        tokenizer.encode(text, add_special_tokens=False) for text in (THINK_TAGS.opener, THINK_TAGS.closer)
    )
    vectors = np.random.default_rng(0).normal(0, 0.02, (len(lengths), 1, model.config.get_text_config().hidden_size))
    requests = []
    for index, (instance, length) in enumerate(zip(make_requests(tokenizer, lengths), lengths, strict=True)):
        prompt, primer = tuple(tokenizer.encode(instance.args[0])), Primer(vectors[index].astype(np.float32), 0)
        context = Context(prompt, (*opener, 0, *closer), primer, len(opener))
        rules = StopRules(length, (), (), THINK_TAGS, thinking=False, block="closed")
        requests.append(Request(context, rules, sampling, seed=index + 1))  # Seed 0 is the self-check's.
    return requests


def run_ours(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    requests: Sequence[Request],
    options: EngineOptions,
    runner: type[EagerRunner] | None,
) -> Run:
    """Every step must be launched by `runner`, or by none if the options ask for the generate engine."""
    engine, collector, activity = AutoEngine(model, tokenizer, options), _Collector(), Activity()
    with _only(runner):
        began = time.perf_counter()
        engine.complete(requests, collector, activity)  # It ends by reading its tokens, so the device is idle.
        seconds = time.perf_counter() - began
    tokens, counters = [collector.tokens[request] for request in requests], activity.counters
    if [len(row) for row in tokens] != [request.rules.budget for request in requests]:
        raise InvalidRun("A request stopped early, so the timing would be too good.")
    per_step = counters.tokens / counters.steps if counters.steps else 1.0
    return Run(seconds - counters.compile_seconds, counters.compile_seconds, per_step, counters.preempted, tokens)


def time_stock(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, lengths: Sequence[int], *, cudnn: bool
) -> float:
    """One batch, which runs as long as its longest request: stock cannot know the lengths in advance."""
    stock = HFLM(model, tokenizer=tokenizer, batch_size=len(lengths))
    requests = make_requests(tokenizer, [max(lengths)] * len(lengths))
    usual = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    try:
        began = time.perf_counter()
        stock.generate_until(requests, disable_tqdm=True)
        return time.perf_counter() - began
    finally:
        torch.backends.cuda.enable_cudnn_sdp(usual)


@contextmanager
def _only(runner: type[EagerRunner] | None) -> Iterator[None]:
    launches: Counter[type[EagerRunner]] = Counter()
    methods = {each: each.launch for each in (EagerRunner, GraphRunner)}

    def launch(self: EagerRunner, slots: list[int], drafts: Drafts, pooling: bool) -> PendingResult:
        launches[type(self)] += 1
        return methods[type(self)](self, slots, drafts, pooling)

    with ExitStack() as patches:
        threshold = 0 if runner is GraphRunner else math.inf
        patches.enter_context(mock.patch.object(paged_engine, "STEPS_WORTH_COMPILING", threshold))
        for each in methods:
            patches.enter_context(mock.patch.object(each, "launch", launch))
        yield
    if set(launches) != ({runner} if runner else set()):
        used = ", ".join(each.__name__ for each in launches) or "generate"
        raise InvalidRun(
            f"The run fell back: it was meant for {runner.__name__ if runner else 'generate'}, and used {used}."
        )
