"""`r2t probe`: what R2T and each control do to a model, on a few problems."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path

from r2t_lmeval import demo
from r2t_lmeval.analysis.tables import PROBE_HEADER, Table, probe_cells
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import user_cache_folder
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.prompts import questions_of
from r2t_lmeval.method.primer import Method, Priming
from r2t_lmeval.method.probe import PROBLEMS, ProbeResult
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import PRIMERS, Mode
from r2t_lmeval.study.checkpoints import Checkpoints
from r2t_lmeval.study.options import CUSTOM_TASK, RunOptions, TaskSpec
from r2t_lmeval.study.processes import is_first_process
from r2t_lmeval.study.task_loading import LoadedTask, begin_run, load_all

BUILT_IN_PROBLEMS = TaskSpec(CUSTOM_TASK, str(Path(demo.__file__).parent / "problems" / "balances.jsonl"))
SHOWN_CHARACTERS = 40
LEGEND = (
    "Surprise is the mean negative log-likelihood, under that primer, of what the model writes after an empty block. "
    "The norms are those of the injected position and of an ordinary token, after the second layer."
)


@dataclass(frozen=True)
class ProbeReport:
    model: str
    mode: Mode
    tasks: list[str]
    hold_out: str
    primers: dict[str, ProbeResult]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def to_text(self) -> str:
        table = Table(
            title=f"Probe of {self.model} in {self.mode.capitalize()} mode, on {', '.join(self.tasks)}, "
            f"with hold_out={self.hold_out}",
            header=["Primer", *PROBE_HEADER, "First words"],
            rows=[
                [name, *probe_cells(result), result.first_words[0][:SHOWN_CHARACTERS]]
                for name, result in self.primers.items()
            ],
            text_columns=(0, 1, 2, 6),
            notes=[LEGEND],
        )
        return f"{table.to_text()}\n\n{self._conclusion()}"

    def _conclusion(self) -> str:
        rotated = self.primers["rotated"]
        if rotated.derailed:
            return "The rotated vector derails this model, so a study would leave R2T out."
        if self.mode == "reasoning" and not rotated.thinks:
            return "With the rotated vector the model stays fluent, but answers without thinking."
        return "With the rotated vector the model stays fluent. Only a study can say whether it helps."


def probe_file(
    model: str,
    file: str,
    specs: Sequence[TaskSpec],
    options: RunOptions,
    arguments: Mapping[str, object],
    *,
    mode: Mode | None = None,
    cache_prefix: Path | None = None,
) -> ProbeReport | None:
    """Probe a rotation file under these method `arguments`. Only the first of several processes gets the report."""
    rotation = Rotation.load(file)
    mode = mode or mode_of(rotation) or "reasoning"
    checkpoints = Checkpoints({mode: model}, options, cache_prefix or user_cache_folder() / "fit")
    checkpoints.check_width(mode, rotation)
    tasks = load_all(specs or [BUILT_IN_PROBLEMS], options, groups=True)
    checkpoints.check_can_run(tasks)
    methods = primer_methods(checkpoints, mode, rotation, tasks, arguments)
    with closing(checkpoints):
        checkpoints.get(mode)  # Every process loads it, before the first works alone.
        return report_on(checkpoints.get(mode), mode, tasks, methods) if is_first_process() else None


def primer_methods(
    checkpoints: Checkpoints,
    mode: Mode,
    rotation: Rotation,
    tasks: Sequence[LoadedTask],
    arguments: Mapping[str, object],
) -> dict[str, Method]:
    """R2T, `soft`, the controls and any primer that `arguments` name, each under the rest of `arguments`."""
    asked = checkpoints.method(mode, rotation, **arguments)
    try:
        check_enough_rows(asked, tasks)
    except R2TError:
        if "hold_out" in arguments:
            raise
        arguments = {**arguments, "hold_out": "problem"}  # A probe scores nothing, so the task's other rows may stay.
        check_enough_rows(checkpoints.method(mode, rotation, **arguments), tasks)
    names = dict.fromkeys([*PRIMERS, asked.spec.primer])
    return {name: checkpoints.method(mode, rotation, **{**arguments, "primer": name}) for name in names}


def report_on(model: PrimedLM, mode: Mode, tasks: Sequence[LoadedTask], methods: Mapping[str, Method]) -> ProbeReport:
    begin_run(model, tasks)
    labels = [each.spec.label for each in _probed_tasks(tasks)]
    return ProbeReport(
        model.pipeline.model.name, mode, labels, methods["rotated"].spec.hold_out, probe(model, tasks, methods)
    )


def probe(
    model: PrimedLM, tasks: Sequence[LoadedTask], methods: Mapping[str, Method], *, only_saved: bool = False
) -> dict[str, ProbeResult]:
    """Try `methods` on the first problems of `tasks`, taken in turn. Their run must have begun."""
    if not methods:
        return {}
    chosen = _probed_tasks(tasks)
    by_task = [each.instances(model, list(range(min(PROBLEMS, each.problems)))) for each in chosen]
    instances = [instance for turn in zip_longest(*by_task) for instance in turn if instance]
    return model.probe([each.task for each in chosen], instances, methods, only_saved=only_saved)


def check_enough_rows(method: Method, tasks: Sequence[LoadedTask]) -> None:
    """Raise if too few of the rotation's rows would be left for one of the tasks."""
    assert method.rotation is not None
    priming = Priming(method)
    for each in tasks:
        priming.prepare(questions_of(each.task))


def mode_of(rotation: Rotation) -> Mode | None:
    """The mode that it was fitted for, if its file says."""
    if rotation.provenance is None:
        return None
    return "base" if rotation.provenance.mode == "base" else "reasoning"


def _probed_tasks(tasks: Sequence[LoadedTask]) -> list[LoadedTask]:
    """Chosen by their content, so that the order in which they were listed does not change a result."""
    return sorted(tasks, key=lambda each: each.benchmark)[:PROBLEMS]
