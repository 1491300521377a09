"""Section 4.1: think through a few problems of each task, keep the correct traces, and pair them with their prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object
from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.delimiters import Delimiters
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness.origins import question_of, questions_of
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.tally import STRAY_TRACES
from r2t_lmeval.method.rotation import MIN_ROWS, Rotation
from r2t_lmeval.method.rotation_file import Provenance, Source
from r2t_lmeval.study.task_loading import LoadedTask, begin_run


@dataclass(frozen=True)
class Traces:
    """The problems whose traces were kept, and e_th of each."""

    reasoning_model: str
    kind: str  # "correct", "wrong" or "all".
    instances: list[Instance]
    embeddings: np.ndarray
    sources: list[Source]


@dataclass(frozen=True)
class _Outcome:
    is_right: bool
    embedding: np.ndarray | None  # Only a closed trace has one.
    other_delimiters: Delimiters | None

    def is_kept(self, kind: str) -> bool:
        is_usable = self.embedding is not None and self.other_delimiters is None
        return is_usable and kind in ("all", "correct" if self.is_right else "wrong")


def grading_metric(loaded: LoadedTask) -> str:
    """The task's first metric that scores each problem, higher being better."""
    for name, aggregation in loaded.task.aggregation().items():
        if aggregation is mean and loaded.task.higher_is_better().get(name):
            return name
    raise R2TError(f"{loaded.spec.label} has no metric that says whether one answer is right. Fit on a task that has.")


def collect_traces(model: PrimedLM, tasks: Sequence[LoadedTask], count: int | None, kind: str = "correct") -> Traces:
    """Generate, in reasoning mode and unprimed, the first sample of `count` problems of each task."""
    begin_run(model, tasks)
    chosen = [(loaded, instance) for loaded in tasks for instance in _choose_problems(model, loaded, count)]
    outcomes = _try_problems(model, chosen)
    _check_delimiters(outcomes, model.builder.delimiters)
    kept = [index for index, outcome in enumerate(outcomes) if outcome.is_kept(kind)]
    if len(kept) < MIN_ROWS:
        closed = sum(outcome.embedding is not None for outcome in outcomes)
        right = sum(outcome.is_right for outcome in outcomes)
        raise R2TError(
            f"Too few {'closed' if kind == 'all' else kind} traces to fit a rotation: {len(kept)} of {len(chosen)} "
            f"problems, and {MIN_ROWS} are needed ({closed} had a closed trace, {right} a right answer). "
            "Use a model that thinks (--reasoning-model for --mode base), a larger budget "
            f"(--gen_kwargs max_gen_toks=N), or more or {'harder' if kind == 'wrong' else 'easier'} problems."
        )

    sources = []
    for loaded in tasks:
        tried = {index for index, (owner, _) in enumerate(chosen) if owner is loaded}
        wordings = sorted({question.origin.wording for question in questions_of(loaded.task)})
        sources.append(Source(loaded.spec.label, loaded.benchmark, len(tried), len(tried.intersection(kept)), wordings))
    embeddings = np.array([outcomes[index].embedding for index in kept])
    return Traces(model.weights.name, kind, [chosen[index][1] for index in kept], embeddings, sources)


def fit_rotation(model: PrimedLM, traces: Traces, settings: str = "") -> Rotation:
    """Pair the traces with e_in of `model`, in the mode that it is set to."""
    composer = model.builder
    provenance = Provenance(
        model=model.weights.name,
        weights=model.weights.fingerprint(),
        reasoning_model=traces.reasoning_model,
        mode="reasoning" if composer.thinking else "base",
        think_open=composer.delimiters.opener,
        think_close=composer.delimiters.closer,
        settings=settings,
        sources=traces.sources,
        origins=[question_of(instance).origin for instance in traces.instances],
        traces=traces.kind,
    )
    rotation = Rotation.fit(model.embed_prompts(traces.instances), traces.embeddings, provenance=provenance)
    return broadcast_object_list([rotation])[0]  # Other hardware would round differently.


def _choose_problems(model: PrimedLM, loaded: LoadedTask, count: int | None) -> list[Instance]:
    shuffled = sorted(range(loaded.problems), key=lambda index: digest(loaded.options.seed[2], index))
    loaded.task.set_config("repeats", 1)
    return loaded.instances(model, sorted(shuffled[:count]))


def _try_problems(model: PrimedLM, chosen: Sequence[tuple[LoadedTask, Instance]]) -> list[_Outcome]:
    """Each process generates and grades a share, and all get every outcome."""
    share = range(model.rank, len(chosen), model.world_size)
    instances = [chosen[index][1] for index in share]
    for instance, response in zip(instances, model.generate_until(instances, pool=True), strict=True):
        instance.resps = [response]

    outcomes = []
    for loaded in dict.fromkeys(chosen[index][0] for index in share):
        own = {index: chosen[index][1] for index in share if chosen[index][0] is loaded}
        for index, is_right in zip(own, _grade(loaded, list(own.values())), strict=True):
            completion = own[index].resps[0].completion
            outcomes.append((index, _Outcome(is_right, completion.thinking_embedding, completion.other_delimiters)))
    by_index = dict(gather_object(outcomes))
    return [by_index[index] for index in range(len(chosen))]


def _grade(loaded: LoadedTask, instances: Sequence[Instance]) -> list[bool]:
    """An answer is right if it gets full marks under any of the task's filters."""
    task, metric = loaded.task, grading_metric(loaded)
    task._instances = instances
    task.apply_filters()

    def is_right(instance: Instance, filtered: object) -> bool:
        scores = task.process_results(instance.doc, [filtered])
        score = scores.get(metric, next(iter(scores.values())))  # A metric function may report under other names.
        return isinstance(score, int | float | np.number | np.bool_) and bool(score >= 1)

    return [any(is_right(each, filtered) for filtered in each.filtered_resps.values()) for each in instances]


def _check_delimiters(outcomes: Sequence[_Outcome], expected: Delimiters) -> None:
    """Primers would be injected between delimiters that the model does not use. A stray trace is only left out."""
    others = [outcome.other_delimiters for outcome in outcomes if outcome.other_delimiters]
    if len(others) > STRAY_TRACES * len(outcomes):
        raise R2TError(
            f"The model wrote {len(others)} of {len(outcomes)} traces between {others[0].open_marker} and "
            f"{others[0].close_marker}, not {expected.open_marker} and {expected.close_marker}. Add "
            f"think_open={others[0].opener!r} and think_close={others[0].closer!r} to model_args."
        )
