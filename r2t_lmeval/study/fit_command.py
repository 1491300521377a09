"""`r2t fit`: from a model and some tasks to a rotation file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from r2t_lmeval.analysis.tables import summarise
from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError, check_count
from r2t_lmeval.files import user_cache_folder
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import Mode
from r2t_lmeval.study.checkpoints import Checkpoints
from r2t_lmeval.study.fitting import collect_traces, fit_rotation, grading_metric
from r2t_lmeval.study.options import PROBLEMS_PER_TASK, RunOptions, TaskSpec
from r2t_lmeval.study.probing import primer_methods, report_on
from r2t_lmeval.study.processes import is_first_process
from r2t_lmeval.study.task_loading import LoadedTask, load_all

ONE_BENCHMARK = "All its pairs come from one benchmark, which it can prime only with hold_out=problem."


def fit_and_probe(
    model: str,
    specs: Sequence[TaskSpec],
    output: Path,
    options: RunOptions,
    *,
    mode: Mode = "reasoning",
    reasoning_model: str | None = None,
    traces: str = "correct",
    problems_per_task: int | None = None,
    cache_prefix: Path | None = None,
    overwrite: bool = False,
) -> Iterator[str]:
    """Fit, save and probe. The first of several processes gets the text to show after each step."""
    if not specs:
        raise R2TError("Name something to fit on: --tasks A,B or --problems FILE.")
    if mode == "reasoning" and reasoning_model not in (None, model):
        raise R2TError(
            "--reasoning-model supplies the traces for a base model: add --mode base. To prime the reasoning model "
            "itself, give it alone as --model."
        )
    if problems_per_task is not None:
        check_count("--problems_per_task", problems_per_task, 1)
    count = problems_per_task or (None if options.limit else PROBLEMS_PER_TASK)
    models: dict[Mode, str] = {"reasoning": reasoning_model or model, mode: model}
    settings = _settings(models, specs, count, options, traces)
    _check_output(output, None if overwrite else settings)

    checkpoints = Checkpoints(models, options, cache_prefix or user_cache_folder() / "fit")
    checkpoints.warn_if_it_may_not_think()
    tasks = load_all(specs, options, groups=True)
    checkpoints.check_can_run(tasks)
    for each in tasks:
        grading_metric(each)

    with closing(checkpoints):
        kept = collect_traces(checkpoints.get("reasoning"), tasks, count, traces)
        rotation = fit_rotation(checkpoints.get(mode), kept, settings)
        if is_first_process():
            rotation.save(output, overwrite=overwrite)
            yield f"{summarise(rotation)}\n\nSaved {output}"
            if len(rotation.benchmarks) == 1:
                yield ONE_BENCHMARK
            yield f"\n{_probe_text(checkpoints, mode, rotation, tasks)}"


def _probe_text(checkpoints: Checkpoints, mode: Mode, rotation: Rotation, tasks: Sequence[LoadedTask]) -> str:
    try:
        methods = primer_methods(checkpoints, mode, rotation, tasks, {})
        return report_on(checkpoints.get(mode), mode, tasks, methods).to_text()
    except R2TError as error:  # The file is sound all the same.
        return f"It could not be probed on its own problems. {error}"


def _settings(
    models: dict[Mode, str], specs: Sequence[TaskSpec], count: int | None, options: RunOptions, traces: str
) -> str:
    """The digest by which a rerun knows its own file. Files hold it, so an argument at its default adds nothing."""
    flags = [options.model_args, options.gen_kwargs, options.metadata, options.limit, options.seed]
    parts: list[object] = [models, [spec.label for spec in specs], count, flags]
    if traces != "correct" or options.system_instruction:
        parts.append([traces, options.system_instruction])
    return digest(*parts)


def _check_output(output: Path, settings: str | None) -> None:
    """Refuse now a file that could not be saved later. With `settings`, only the same fit's file may be there."""
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if output.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise R2TError(f"Cannot write the file {output}. Give --output a file name in a folder that you can write to.")
    if settings is None or not output.exists():
        return
    try:
        provenance = Rotation.load(output).provenance
    except R2TError:
        provenance = None
    if provenance is None or provenance.settings != settings:
        raise R2TError(f"{output} exists and is not this fit's rotation. Choose another --output, or pass --overwrite.")
