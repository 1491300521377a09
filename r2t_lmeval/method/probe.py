"""A first look at what a primer does to a model: a few tokens of a few problems.

Each primer is set against the unprimed model, which shows whether its text is broken, and against a newline in the
vector's place, which shows how far it moves the next-token distributions.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from r2t_lmeval.engines.delimiters import opened_by
from r2t_lmeval.engines.protocol import Completion, Context, ProbeScore, Request

if TYPE_CHECKING:  # The analysis reads results, and must not load torch.
    from r2t_lmeval.method.pipeline import Pipeline
    from r2t_lmeval.method.prompt import Prompt, RequestBuilder

PROBLEMS = 4
TOKENS = 16  # That each primer writes.
READ_TOKENS = 64  # Of the unprimed answer, which are read under each primer.
# In nats per token. Fluent models were measured at up to 2.1, and derailed ones at 6 or more.
SURPRISING, GIBBERISH = 3.5, 6.0
DISTURBING_KL = 0.15  # On SmolLM3-3B, a primer at 0.06 did no harm that could be seen, and one at 0.31 cost 31 points.
SINK, NO_SINK = 0.5, 0.25  # Cosines with the first token's state. Sinks were measured at 0.85 or more.
REPETITIVE = 0.4  # The share of distinct pairs of neighbouring tokens, below which a text is a loop.
STUTTER = re.compile(r"(?<!\S)([^\s\d]+)(?:\s+\1){3}(?!\w)")  # One word or mark four times running.


@dataclass(frozen=True)
class ProbeResult:
    """What the probe saw of one primer. A measure is None where nothing is injected, or the engine cannot see it."""

    derailed: bool
    thinks: bool
    surprise: float | None  # The unprimed answer's negative log-likelihood under the primer, in nats per token.
    norm: float | None  # Of the injected position, after the second layer.
    token_norm: float | None  # Of an ordinary token there.
    first_words: list[str]  # For each problem, the worst first.
    kl: float | None = None  # From the distributions with a newline in the vector's place, in nats per token.
    sink: float | None = None  # The injected position's cosine with the first token, after the third layer.
    disturbed: bool = False  # Between fluent and derailed.
    drop_outliers: int | None = None  # The smallest power of two that removes the sink, if there is one.

    @property
    def makes_sink(self) -> bool:
        return self.sink is not None and self.sink >= SINK

    def warning(self) -> str:
        """What is wrong, in a sentence or two. It is empty if nothing is."""
        if self.derailed:
            start = repr(self.first_words[0]) if self.first_words[0] else "and ends with no text"
            finding = f"derails the model, which begins {start}."
        elif self.disturbed:
            kl = "" if self.kl is None else f" (KL {self.kl:.2f})"
            finding = f"disturbs the model{kl}, which may cost accuracy though its text reads well."
        else:
            return ""
        if self.makes_sink:
            finding += " Its position becomes a second attention sink."
        return finding + (f" drop_outliers={self.drop_outliers} removes that." if self.drop_outliers else "")


@dataclass
class _Case:
    """One problem under one primer."""

    request: Request
    completion: Completion
    text: str
    newline: Context  # The same block, with a newline in the vector's place.
    unprimed: Sequence[int]  # The unprimed model's answer.
    is_broken: bool  # In a way that the unprimed answer is not.
    measures: dict[str, float | None] = field(default_factory=dict)


def run_probe(
    pipeline: Pipeline,
    builders: Mapping[str, RequestBuilder],
    prompts: Sequence[Prompt],
    seed: int,
    *,
    only_saved: bool = False,
) -> dict[str, ProbeResult]:
    """Try each of `builders`, which have a think block and share their mode, on the first few `prompts`.

    With `only_saved`, nothing is generated, and those that were never tried are left out.
    """
    prompts = [_shortened(prompt, TOKENS) for prompt in prompts[:PROBLEMS]]
    first = next(iter(builders.values()))
    embeddings = pipeline.embed([first.bare_context(prompt) for prompt in prompts])
    problems = list(zip(prompts, embeddings, strict=True))
    requests = {name: [_request(each, *problem, seed) for problem in problems] for name, each in builders.items()}
    # With the mode, since two modes may share a primed context, and differ in the unprimed answer.
    keys = {name: ("probe result", first.mode, list(map(_identity, requests[name]))) for name in builders}
    results = {name: ProbeResult(**saved) for name, saved in pipeline.cache.find(keys).items()}
    missing = {name: builder for name, builder in builders.items() if name not in results}
    if missing and not only_saved:
        prober = pipeline.for_probing()
        cases = _write(prober, missing, requests, prompts, seed)
        _measure(prober, list(cases.values()))
        for name, builder in missing.items():
            result = _judge(pipeline, builder, cases[name])
            if result.makes_sink and builder.method.rotation:
                result = replace(result, drop_outliers=_repair(prober, builder, *problems[0], seed))
            results[name] = result
            pipeline.cache.save(keys[name], asdict(result))
        pipeline.cache.store.flush()
    return {name: results[name] for name in builders if name in results}


def is_degenerate(tokens: Sequence[int], text: str) -> bool:
    """Whether these first tokens hold no word or number, stutter, or go round in a loop."""
    words = set(re.findall(r"[^\W_]+", text))
    if len(tokens) < TOKENS:
        return not words
    has_few_words = len(words) <= 2 and len(set(tokens)) < len(tokens) / 2
    is_loop = len(set(pairwise(tokens))) < REPETITIVE * len(tokens)
    return not words or has_few_words or is_loop or bool(STUTTER.search(text))


def _identity(request: Request) -> tuple[object, ...]:
    return request.context.identity, request.sampling, request.seed, request.extras, request.rules


def _shortened(prompt: Prompt, tokens: int) -> Prompt:
    settings = replace(prompt.settings, budget=tokens, trace_budget=None, stop_strings=())
    return replace(prompt, settings=settings, samples=[0])


def _request(builder: RequestBuilder, prompt: Prompt, e_in: np.ndarray | None, seed: int) -> Request:
    (request,) = builder.requests(prompt, builder.bare_context(prompt), e_in, seed)
    return replace(request, rules=replace(request.rules, pause_after=None, pause_at_closer=False))


def _write(
    pipeline: Pipeline,
    builders: Mapping[str, RequestBuilder],
    requests: Mapping[str, list[Request]],
    prompts: Sequence[Prompt],
    seed: int,
) -> dict[str, list[_Case]]:
    """Let the model begin each problem unprimed, and under each primer."""
    baseline = next(iter(builders.values())).unprimed()
    unprimed = [_request(baseline, _shortened(prompt, READ_TOKENS), None, seed) for prompt in prompts]
    completions = pipeline.complete(baseline, [*unprimed, *(each for name in builders for each in requests[name])])

    vocabulary, delimiters = pipeline.vocabulary, baseline.delimiters

    def opening(request: Request) -> list[int]:
        return [token for token in completions[request].tokens[:TOKENS] if token not in request.rules.end_tokens]

    def begins_badly(request: Request) -> bool:
        text = vocabulary.decode_plain(opening(request))
        for marker in (delimiters.close_marker, delimiters.open_marker):  # A model that writes only these is silent.
            text = text.replace(vocabulary.decode_plain(baseline.chat.encode_part(marker)), "")
        return is_degenerate(completions[request].tokens[:TOKENS], text)

    cases: dict[str, list[_Case]] = {}
    for name, builder in builders.items():
        with_newline = builder.but(think_text="\n")
        for request, plain, prompt in zip(requests[name], unprimed, prompts, strict=True):
            text = vocabulary.decode(opening(request))
            newline = _request(with_newline, prompt, None, seed).context
            is_broken = begins_badly(request) and not begins_badly(plain)
            answer = _without_opener(completions[plain].tokens, baseline)
            cases.setdefault(name, []).append(_Case(request, completions[request], text, newline, answer, is_broken))
    return cases


def _without_opener(tokens: list[int], builder: RequestBuilder) -> list[int]:
    """Our block has opened the trace already."""
    opener = builder.chat.encode_part(builder.delimiters.opener)
    return tokens[len(opener) :] if tokens[: len(opener)] == opener and len(tokens) > len(opener) else tokens


def _measure(pipeline: Pipeline, groups: list[list[_Case]]) -> None:
    """Read the unprimed answers under every primer at once, so that each prompt is read once."""
    cases = [case for group in groups for case in group]
    contexts = [case.request.context for case in cases] + [case.newline for case in cases]
    scores = pipeline.score(contexts, [case.unprimed for case in cases] * 2)
    for case, score, reference in zip(cases, scores, scores[len(cases) :], strict=False):
        case.measures = {"nll": score.nll, "norm": score.norm, "token_norm": reference.token_norm}
        case.measures |= {"kl": _kl(reference, score), "sink": score.sink}
    # Surprise alone is not enough, since an odd but fluent answer has it too.
    in_doubt = [case for case, score in zip(cases, scores, strict=False) if score.nll >= SURPRISING]
    in_doubt = [case for case in in_doubt if not case.is_broken and case.completion.finish_reason == "length"]
    scores = pipeline.score([case.newline for case in in_doubt], [case.completion.tokens for case in in_doubt])
    for case, score in zip(in_doubt, scores, strict=True):
        case.is_broken = score.nll >= GIBBERISH


def _kl(reference: ProbeScore, other: ProbeScore) -> float:
    first, second = (np.nan_to_num(each.log_probs).astype(np.float32) for each in (reference, other))
    return max(float((np.exp(first) * (first - second)).sum(axis=-1).mean()), 0.0)


def _judge(pipeline: Pipeline, builder: RequestBuilder, cases: list[_Case]) -> ProbeResult:
    means = {name: _mean(case.measures[name] for case in cases) for name in cases[0].measures}
    broken = fmean(case.is_broken for case in cases)
    openings = {_first_word(pipeline.vocabulary.decode(case.unprimed)) for case in cases} if builder.thinking else set()
    worst_first = sorted(cases, key=lambda case: (case.is_broken, case.measures["kl"]), reverse=True)
    result = ProbeResult(
        derailed=broken >= 0.5,
        thinks=fmean(not case.is_broken and _thinks(case, openings) for case in cases) >= 0.5,
        surprise=means["nll"],
        norm=means["norm"],
        token_norm=means["token_norm"],
        first_words=[case.text.strip() for case in worst_first],
        kl=means["kl"],
        sink=means["sink"],
    )
    # Text in the block is meant to change what follows.
    has_moved = builder.spec.has_vectors and (means["kl"] or 0) >= DISTURBING_KL
    return replace(result, disturbed=not result.derailed and (broken > 0 or has_moved or result.makes_sink))


def _repair(pipeline: Pipeline, builder: RequestBuilder, prompt: Prompt, e_in: np.ndarray, seed: int) -> int | None:
    """The smallest power of two whose `drop_outliers` removes the sink, which hardly depends on the problem."""
    counts = [1 << power for power in range((len(e_in) // 2).bit_length())]
    contexts = [_request(builder.but(drop_outliers=count), prompt, e_in, seed).context for count in counts]
    scores = pipeline.score(contexts, [contexts[0].prompt[-1:]] * len(counts))
    return next((count for count, score in zip(counts, scores, strict=True) if (score.sink or 0) < NO_SINK), None)


def _thinks(case: _Case, trace_openings: set[str]) -> bool:
    """After a closed block a model may think on without an opener, and then begins as its own traces do."""
    rules, completion = case.request.rules, case.completion
    if rules.block == "open":
        return not case.text.lstrip().startswith(rules.delimiters.close_marker)
    has_closed_a_trace = completion.traced and not completion.unclosed
    has_opened_one = opened_by(case.text) is not None and completion.traced
    return has_closed_a_trace or has_opened_one or _first_word(case.text) in trace_openings - {""}


def _first_word(text: str) -> str:
    return next(iter(text.split()), "")


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
