"""`r2t fit`, from a model and some tasks to a rotation file, and `r2t probe`, which a fit ends with."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from r2t_lmeval import demo
from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError, check_count
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import PRIMERS, Mode
from r2t_lmeval.study.checkpoints import Checkpoints
from r2t_lmeval.study.options import CUSTOM_TASK, PROBLEMS_PER_TASK, RunOptions, TaskSpec
from r2t_lmeval.study.tasks import LoadedTask, begin_run, collect_traces, fit_rotation, load_all, probe, probed_tasks

BUILT_IN_PROBLEMS = TaskSpec(CUSTOM_TASK, str(Path(demo.__file__).parent / "problems" / "balances.jsonl"))


@dataclass(frozen=True)
class ProbeReport:
    model: str
    mode: Mode
    tasks: list[str]
    hold_out: str
    primers: dict[str, ProbeResult]


def fit_and_probe(
    models: Mapping[Mode, str],
    mode: Mode,
    specs: Sequence[TaskSpec],
    output: Path,
    options: RunOptions,
    cache_prefix: Path,
    *,
    traces: str = "correct",
    problems_per_task: int | None = None,
    overwrite: bool = False,
) -> Iterator[Rotation | ProbeReport | None]:
    """The first of several processes gets the rotation as soon as it is saved, and then the probe's report."""
    if not specs:
        raise R2TError("Name something to fit on: --tasks A,B or --problems FILE.")
    if problems_per_task is not None:
        check_count("--problems_per_task", problems_per_task, 1)
    count = problems_per_task or (None if options.limit else PROBLEMS_PER_TASK)
    # The digest by which a rerun knows its own file. Files hold it, so an argument at its default adds nothing.
    flags = [options.model_args, options.gen_kwargs, options.metadata, options.limit, options.seed]
    others = [[traces, options.system_instruction]] if traces != "correct" or options.system_instruction else []
    settings = digest(models, [spec.label for spec in specs], count, flags, *others)
    _check_output(output, None if overwrite else settings)
    checkpoints = Checkpoints(models, options, cache_prefix)
    tasks = load_all(specs, options, groups=True)
    checkpoints.check_can_fit(tasks)

    with closing(checkpoints):
        kept = collect_traces(checkpoints.get("reasoning"), tasks, count, traces)
        rotation = fit_rotation(checkpoints.get(mode), kept, settings)
        if checkpoints.get(mode).rank == 0:
            rotation.save(output, overwrite=overwrite)
            yield rotation
            yield _probe(checkpoints, mode, rotation, tasks, {})


def probe_file(
    model: str,
    mode: Mode | None,
    file: str,
    specs: Sequence[TaskSpec],
    options: RunOptions,
    cache_prefix: Path,
    arguments: Mapping[str, object],
) -> ProbeReport | None:
    """Probe a rotation file under these method `arguments`. Only the first of several processes gets the report."""
    rotation = Rotation.load(file)
    mode = mode or ("base" if rotation.provenance and rotation.provenance.mode == "base" else "reasoning")
    with closing(Checkpoints({mode: model}, options, cache_prefix)) as checkpoints:
        tasks = load_all(specs or [BUILT_IN_PROBLEMS], options, groups=True)
        return _probe(checkpoints, mode, rotation, tasks, arguments)


def _probe(
    checkpoints: Checkpoints, mode: Mode, rotation: Rotation, tasks: list[LoadedTask], arguments: Mapping[str, object]
) -> ProbeReport | None:
    """R2T, `soft`, the controls and any primer that `arguments` name, each under the rest of `arguments`."""
    try:
        checkpoints.check_can_run(mode, tasks, checkpoints.method(mode, rotation, **arguments))
    except R2TError:
        arguments = {"hold_out": "problem", **arguments}  # A probe scores nothing, so the task's other rows may stay.
        checkpoints.check_can_run(mode, tasks, checkpoints.method(mode, rotation, **arguments))
    names = dict.fromkeys([*PRIMERS, str(arguments.get("primer", "rotated"))])
    methods = {name: checkpoints.method(mode, rotation, **{**arguments, "primer": name}) for name in names}
    model = checkpoints.get(mode)  # Every process loads it, before the first works alone.
    if model.rank != 0:
        return None
    begin_run(model, tasks)
    labels, hold_out = [each.spec.label for each in probed_tasks(tasks)], methods["rotated"].spec.hold_out
    return ProbeReport(model.pipeline.model.name, mode, labels, hold_out, probe(model, tasks, methods))


def _check_output(output: Path, settings: str | None) -> None:
    """Refuse now a file that could not be saved later. With `settings`, only the same fit's file may be there."""
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if output.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise R2TError(f"Cannot write the file {output}. Give --output a file name in a folder that you can write to.")
    if settings is None or not output.exists():
        return
    with suppress(R2TError):
        if (provenance := Rotation.load(output).provenance) and provenance.settings == settings:
            return
    raise R2TError(f"{output} exists and is not this fit's rotation. Choose another --output, or pass --overwrite.")
