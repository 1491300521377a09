"""Section 4.1: keep the traces that reached a right answer, and pair their e_th with their prompts' e_in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from r2t_lmeval.engines.delimiters import STRAY_TRACES, Delimiters
from r2t_lmeval.engines.protocol import Completion
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.pipeline import Pipeline
from r2t_lmeval.method.prompt import Prompt, RequestBuilder
from r2t_lmeval.method.rotation import MIN_ROWS, Provenance, Rotation, Source


@dataclass(frozen=True)
class Traces:
    """The traces that a fit keeps."""

    reasoning_model: str
    kind: str  # "correct", "wrong" or "all".
    embeddings: np.ndarray  # e_th, [N, D].
    sources: list[Source]


def keep_traces(
    completions: Sequence[Completion], are_right: Sequence[bool], kind: str, delimiters: Delimiters
) -> list[int]:
    """The indices of the completions that closed a trace, and whose answers are of the `kind` that is wanted."""
    _check_delimiters(completions, delimiters)
    closed = [index for index, each in enumerate(completions) if each.thinking_embedding is not None]
    usable = [index for index in closed if completions[index].other_delimiters is None]
    kept = [index for index in usable if kind in ("all", "correct" if are_right[index] else "wrong")]
    if len(kept) < MIN_ROWS:
        raise R2TError(
            f"Too few {'closed' if kind == 'all' else kind} traces to fit a rotation: {len(kept)} of "
            f"{len(completions)} problems, and {MIN_ROWS} are needed ({len(closed)} had a closed trace, "
            f"{sum(are_right)} a right answer). Use a model that thinks (--reasoning-model for --mode base), a larger "
            f"budget (--gen_kwargs max_gen_toks=N), or more or {'harder' if kind == 'wrong' else 'easier'} problems."
        )
    return kept


def fit_pairs(
    pipeline: Pipeline, builder: RequestBuilder, prompts: Sequence[Prompt], traces: Traces, settings: str = ""
) -> Rotation:
    """Pair the traces with e_in of their `prompts`, from the model and in the mode that is to be primed."""
    provenance = Provenance(
        model=pipeline.model.name,
        weights=pipeline.model.fingerprint,
        reasoning_model=traces.reasoning_model,
        mode=builder.mode,
        think_open=builder.delimiters.opener,
        think_close=builder.delimiters.closer,
        settings=settings,
        sources=traces.sources,
        origins=[prompt.question.origin for prompt in prompts],
        traces=traces.kind,
    )
    inputs = pipeline.embed([builder.bare_context(prompt) for prompt in prompts])
    return Rotation.fit(inputs, traces.embeddings, provenance=provenance)


def _check_delimiters(completions: Sequence[Completion], expected: Delimiters) -> None:
    """Primers would be injected between delimiters that the model does not use. A stray trace is only left out."""
    others = [completion.other_delimiters for completion in completions if completion.other_delimiters]
    if len(others) > STRAY_TRACES * len(completions):
        raise R2TError(
            f"The model wrote {len(others)} of {len(completions)} traces between {others[0].open_marker} and "
            f"{others[0].close_marker}, not {expected.open_marker} and {expected.close_marker}. Add "
            f"think_open={others[0].opener!r} and think_close={others[0].closer!r} to model_args."
        )
