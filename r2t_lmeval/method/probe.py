"""A first look at what a primer does to a model: a few tokens of a few problems."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from r2t_lmeval.engines.delimiters import opened_by
from r2t_lmeval.engines.protocol import Completion, Engine, ProbeScore, Request, complete_all

if TYPE_CHECKING:  # The analysis reads results, and must not load torch.
    from r2t_lmeval.method.prompt import Prompt, RequestBuilder


@dataclass(frozen=True)
class ProbeResult:
    """A measure is None where nothing is injected, or the engine cannot see it."""

    derailed: bool
    thinks: bool
    surprise: float | None  # At what the model writes after an empty block, in nats per token.
    norm: float | None  # Of the injected position, after the second layer.
    token_norm: float | None  # Of an ordinary token there.
    first_words: list[str]  # For each problem.


PROBLEMS = 3
TOKENS = 16
# In nats per token. Fluent models were measured at up to 2.1, and derailed ones at 6 or more.
SURPRISING = 3.5
GIBBERISH = 6.0
REPETITIVE = 0.4  # The share of distinct pairs of neighbouring tokens, below which a text is a loop.
STUTTER = re.compile(r"(?<!\S)([^\s\d]+)(?:\s+\1){3}(?!\w)")  # One word or mark four times running.


@dataclass(frozen=True)
class _Trial:
    """One problem under one primer."""

    request: Request
    completion: Completion
    text: str

    @property
    def is_degenerate(self) -> bool:
        """Whether it wrote no word or number, stuttered or went round in a loop."""
        tokens, words = self.completion.tokens, set(re.findall(r"[^\W_]+", self.text))
        if len(tokens) < TOKENS:
            return not words
        has_few_words = len(words) <= 2 and len(set(tokens)) < len(tokens) / 2
        is_loop = len(set(pairwise(tokens))) < REPETITIVE * len(tokens)
        return not words or has_few_words or is_loop or bool(STUTTER.search(self.text))


@dataclass
class _Case:
    """One problem under a primer, beside the same problem after an empty block."""

    primed: _Trial
    empty: _Trial
    under_primer: ProbeScore | None = None  # Of what was written after the empty block.
    ordinary: ProbeScore | None = None  # Of the same, with no primer.
    is_gibberish: bool = False

    @property
    def is_suspect(self) -> bool:
        is_surprising = self.under_primer is None or self.under_primer.surprise >= SURPRISING
        return is_surprising and not self.empty.is_degenerate

    @property
    def may_be_gibberish(self) -> bool:
        return self.is_suspect and not self.primed.is_degenerate and self.primed.completion.finish_reason == "length"

    @property
    def is_derailed(self) -> bool:
        """Surprise alone is not enough, since an odd but fluent answer has it too."""
        return self.is_suspect and (self.primed.is_degenerate or self.is_gibberish)


def shortened(prompts: Sequence[Prompt]) -> list[Prompt]:
    """The first few prompts, each with one sample of a few tokens."""
    return [
        replace(
            prompt, settings=replace(prompt.settings, budget=TOKENS, trace_budget=None, stop_strings=()), samples=[0]
        )
        for prompt in prompts[:PROBLEMS]
    ]


def run_probe(
    engine: Engine,
    composers: Mapping[str, RequestBuilder],
    prompts: Sequence[Prompt],
    embeddings: Sequence[np.ndarray],
    seed: int,
) -> dict[str, ProbeResult]:
    """Try each of the primed `composers`, which share their model and mode, on `shortened` prompts with their e_in."""
    first = next(iter(composers.values()))

    def requests_of(composer: RequestBuilder) -> list[Request]:
        return [request for (request,) in composer.compose(prompts, lambda _: embeddings, seed)]

    requests = {("primed", name): requests_of(composer) for name, composer in composers.items()}
    for composer in composers.values():
        requests["empty", composer.method.spec.layout] = requests_of(composer.with_empty_block())
    requests["unprimed", ""] = requests_of(first.unprimed()) if first.thinking else []
    completions = _complete_distinct(engine, [request for group in requests.values() for request in group])

    def trial(request: Request) -> _Trial:
        completion = completions[request]
        written = [token for token in completion.tokens if token not in request.rules.end_tokens]
        return _Trial(request, completion, str(first.chat.tokenizer.decode(written)))

    trials = {key: [trial(request) for request in group] for key, group in requests.items()}
    cases = {
        name: list(map(_Case, trials["primed", name], trials["empty", composer.method.spec.layout]))
        for name, composer in composers.items()
    }
    _take_readings(engine, [case for group in cases.values() for case in group])
    trace_openings = {_first_word(each.completion.trace) for each in trials["unprimed", ""]} - {""}
    return {name: _judge(group, trace_openings) for name, group in cases.items()}


def _complete_distinct(engine: Engine, requests: Sequence[Request]) -> dict[Request, Completion]:
    """The `empty` control is the very request that the others are measured against, and is generated once."""
    keys = {request: (request.context.identity, request.rules, request.sampling, request.seed) for request in requests}
    distinct = {key: request for request, key in keys.items()}
    completions = dict(zip(distinct, complete_all(engine, list(distinct.values())), strict=True))
    return {request: completions[key] for request, key in keys.items()}


def _take_readings(engine: Engine, cases: list[_Case]) -> None:
    """Read for all the primers together, so that each prompt is read once."""
    empties = [case.empty for case in cases]
    readings = _read(engine, [case.primed for case in cases] + empties, empties * 2)
    for case, under_primer, ordinary in zip(cases, readings, readings[len(cases) :], strict=False):
        case.under_primer, case.ordinary = under_primer, ordinary
    in_doubt = [case for case in cases if case.may_be_gibberish]
    readings = _read(engine, [case.empty for case in in_doubt], [case.primed for case in in_doubt])
    for case, reading in zip(in_doubt, readings, strict=True):
        case.is_gibberish = reading is not None and reading.surprise >= GIBBERISH


def _read(engine: Engine, readers: list[_Trial], writers: list[_Trial]) -> Sequence[ProbeScore | None]:
    """How the contexts of `readers` take what `writers` wrote."""
    contexts = [trial.request.context for trial in readers]
    readings = engine.read(contexts, [trial.completion.tokens for trial in writers]) if readers else None
    return readings or [None] * len(readers)


def _judge(cases: list[_Case], trace_openings: set[str]) -> ProbeResult:
    return ProbeResult(
        derailed=fmean(case.is_derailed for case in cases) >= 0.5,
        thinks=fmean(not case.is_derailed and _thinks(case.primed, trace_openings) for case in cases) >= 0.5,
        surprise=_mean([case.under_primer.surprise for case in cases if case.under_primer]),
        norm=_mean([case.under_primer.norm for case in cases if case.under_primer]),
        token_norm=_mean([case.ordinary.token_norm for case in cases if case.ordinary]),
        first_words=[case.primed.text.strip() for case in cases],
    )


def _thinks(trial: _Trial, trace_openings: set[str]) -> bool:
    """After a closed block a model may think on without an opener, and then begins as its own traces do."""
    rules = trial.request.rules
    if rules.block == "open":
        return not trial.text.lstrip().startswith(rules.delimiters.close_marker)
    has_closed_a_trace = trial.completion.traced and not trial.completion.unclosed
    has_opened_one = opened_by(trial.text) is not None and trial.completion.traced
    return has_closed_a_trace or has_opened_one or _first_word(trial.text) in trace_openings


def _first_word(text: str) -> str:
    return next(iter(text.split()), "")


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
