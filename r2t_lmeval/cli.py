"""The `r2t` command: parsing and printing. Each command imports what it needs, so that the others start quickly."""

import argparse
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval._cli.utils import MergeDictAction, SplitArgs

from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import user_cache_folder
from r2t_lmeval.method.spec import MODES, MethodSpec
from r2t_lmeval.problems import is_hub_name
from r2t_lmeval.study.options import (
    BACKENDS,
    CUSTOM_TASK,
    DEFAULT_SEEDS,
    PROBLEMS_PER_TASK,
    TRACES,
    RunOptions,
    TaskSpec,
)

if TYPE_CHECKING:
    from r2t_lmeval.study.commands import ProbeReport

SHOWN_CHARACTERS = 32
PROBE_LEGEND = (
    "KL is how far the primer moves the next-token distributions from those with a newline in its place, and surprise "
    "is the unprimed answer's negative log-likelihood under it, both in nats per token. Sink is the injected "
    "position's cosine with the first token. The norms are of that position and of an ordinary token."
)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(_build_parser().parse_args(arguments))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would fail again as it exits.
        return 128 + signal.SIGPIPE


def _run(parsed: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("r2t_lmeval").setLevel(logging.INFO)
    # lm-eval would repeat its advice and its instant progress bars for every cell of a study.
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    os.environ.setdefault("TQDM_DELAY", "2")
    try:
        parsed.command(parsed)
    except R2TError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to continue.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _fit(parsed: argparse.Namespace) -> None:
    from r2t_lmeval.analysis.tables import summarise
    from r2t_lmeval.method.rotation import Rotation
    from r2t_lmeval.study.commands import ProbeReport, fit_and_probe

    if parsed.mode == "reasoning" and parsed.reasoning_model not in (None, parsed.model):
        raise R2TError(
            "--reasoning-model supplies the traces for a base model: add --mode base. To prime the reasoning model "
            "itself, give it alone as --model."
        )
    steps = fit_and_probe(
        {"reasoning": parsed.reasoning_model or parsed.model, parsed.mode: parsed.model},
        parsed.mode,
        _task_specs(parsed),
        parsed.output,
        RunOptions(**_run_flags(parsed)),
        parsed.use_cache or user_cache_folder() / "fit",
        traces=parsed.traces,
        problems_per_task=parsed.problems_per_task,
        overwrite=parsed.overwrite,
    )
    rotation = next(steps, None)
    if not isinstance(rotation, Rotation):  # Only the first process gets it.
        return
    print(f"{summarise(rotation)}\n\nSaved {parsed.output}", flush=True)
    if len(rotation.benchmarks) == 1:
        print("All its pairs come from one benchmark, which it can prime only with hold_out=problem.")
    try:
        print(*(f"\n{_probe_text(report)}" for report in steps if isinstance(report, ProbeReport)))
    except R2TError as error:  # The file is sound all the same.
        print(f"\nIt could not be probed on its own problems. {error}")


def _probe(parsed: argparse.Namespace) -> None:
    from r2t_lmeval.study.commands import probe_file

    given = parsed.model_args or {}
    method = {name: given[name] for name in given if name in MethodSpec.treatment_fields() and name != "rotation"}
    parsed.model_args = {name: value for name, value in given.items() if name not in method}
    specs, options = _task_specs(parsed), RunOptions(**_run_flags(parsed))
    cache = parsed.use_cache or user_cache_folder() / "fit"
    report = probe_file(parsed.model, parsed.mode, parsed.rotation, specs, options, cache, method)
    if report:
        print(json.dumps(asdict(report), indent=2) if parsed.json else _probe_text(report))


def _probe_text(report: ProbeReport) -> str:
    from r2t_lmeval.analysis.tables import PROBE_HEADER, Table, probe_cells

    table = Table(
        title=f"Probe of {report.model} in {report.mode.capitalize()} mode, on {', '.join(report.tasks)}, "
        f"with hold_out={report.hold_out}",
        header=["Primer", *PROBE_HEADER, "Worst problem's text"],
        rows=[
            [name, *probe_cells(each), each.first_words[0][:SHOWN_CHARACTERS]] for name, each in report.primers.items()
        ],
        text_columns=(0, 1, 2, len(PROBE_HEADER) + 1),
        notes=[PROBE_LEGEND],
    )
    lines = [f"The {name} primer {each.warning()}" for name, each in report.primers.items() if each.warning()]
    rotated = report.primers["rotated"]
    if rotated.derailed:
        lines.append("A study would leave R2T out.")
    elif report.mode == "reasoning" and not rotated.thinks:
        lines.append("With the rotated vector the model answers without thinking.")
    elif not rotated.disturbed:
        lines.append("With the rotated vector the model stays fluent. Only a study can say whether it helps.")
    return "\n".join([table.to_text(), "", *lines])


def _inspect(parsed: argparse.Namespace) -> None:
    from r2t_lmeval.analysis.tables import summarise, summarise_as_json
    from r2t_lmeval.method.rotation import Rotation

    rotation = Rotation.load(parsed.file)
    print(summarise_as_json(rotation) if parsed.json else summarise(rotation))


def _compare(parsed: argparse.Namespace) -> None:
    from r2t_lmeval.analysis.compare import compare_runs

    comparison = compare_runs(parsed.baseline, parsed.treated, parsed.metric, parsed.treatment or ())
    print(comparison.to_json() if parsed.json else comparison.to_text())


def _study(parsed: argparse.Namespace) -> None:
    from r2t_lmeval.study.recipe import load_recipe

    recipe = load_recipe(parsed.recipe, {name: value for name, value in vars(parsed).items() if value is not None})

    from r2t_lmeval.study.plan import Plan
    from r2t_lmeval.study.run import Study, is_first_process

    plan = Plan(recipe, parsed.output)
    if is_first_process():
        print(plan.to_text(), file=sys.stdout if parsed.dry_run else sys.stderr)
    if not parsed.dry_run:
        with _only_warnings():
            report = Study(plan).run()
        if report:
            print(report)


def _report(parsed: argparse.Namespace) -> None:
    from r2t_lmeval.analysis.report import report_folders

    print(report_folders(parsed.folders, parsed.output))


@contextmanager
def _only_warnings() -> Iterator[None]:
    """What a single run says of itself would be said for every cell, and the report has it all."""
    logger = logging.getLogger("r2t_lmeval")
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(logging.INFO)


def _setup_bigcodebench(parsed: argparse.Namespace) -> None:
    from r2t_lmeval.scoring import executor

    executor.build_environment(minimal=parsed.minimal)
    if not parsed.minimal:
        executor.check_ready()


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="r2t", description="Rotate2Think for lm-evaluation-harness.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    fit = add("fit", _fit, "Fit a rotation on a model's traces, and probe it.")
    fit.add_argument("--model", required=True, help="the checkpoint to prime")
    fit.add_argument("--reasoning-model", "--reasoning_model", help="for --mode base: the checkpoint that thinks")
    fit.add_argument("--mode", choices=MODES, default="reasoning")
    fit.add_argument("--traces", choices=TRACES, default="correct", help="which to keep (default: correct)")
    fit.add_argument("--output", required=True, type=_path, help="the rotation file to write")
    fit.add_argument("--overwrite", action="store_true", help="replace a different file at --output")
    fit.add_argument("--problems_per_task", type=int, help=f"default {PROBLEMS_PER_TASK}, or all within --limit")

    probe = add("probe", _probe, "See in a few tokens whether R2T or a control disturbs a model.")
    probe.add_argument("--model", required=True, help="the checkpoint to prime")
    probe.add_argument("--rotation", required=True, help="a file from `r2t fit`")
    probe.add_argument("--mode", choices=MODES, help="default: the one that the rotation was fitted for")
    probe.add_argument("--json", action="store_true", help="print JSON")
    for subparser in (fit, probe):
        subparser.add_argument("--tasks", nargs="+", action=SplitArgs, help="lm-eval generation tasks, as A,B")
        subparser.add_argument("--problems", nargs="+", action="extend", help="your own files, or hf://OWNER/NAME")
        subparser.add_argument("--use_cache", type=_path, help="where to keep the work (default: your cache folder)")
        _add_run_flags(subparser)

    inspect = add("inspect", _inspect, "Show a rotation's provenance and geometry.")
    inspect.add_argument("file", help="a file from `r2t fit`")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    compare = add("compare", _compare, "Say whether one lm-eval run beats another.")
    compare.add_argument("baseline", type=_path, help="an output folder of lm_eval --log_samples")
    compare.add_argument("treated", type=_path, help="another, on the same problems")
    compare.add_argument("--metric", help="NAME or NAME,FILTER (default: acc, else the task's first)")
    compare.add_argument("--treatment", nargs="+", action=SplitArgs, help="intended differences, as prompts,mode")
    compare.add_argument("--json", action="store_true", help="print JSON")

    study = add("study", _study, "Run a recipe's baselines, fits, primed runs and controls, and report.")
    study.add_argument("recipe", help="a YAML file, or a shipped recipe: baselines, qwen3-4b, phi-4 and others")
    study.add_argument("--output", required=True, type=_path, help="the study's folder")
    study.add_argument("--model", help="in place of the recipe's checkpoints")
    study.add_argument("--reasoning-model", "--reasoning_model", help="in place of the recipe's reasoning checkpoint")

    demo = add("demo", _study, "Run a study of the small built-in model.")
    demo.add_argument("--output", default=Path("r2t-demo"), type=_path, help="the study's folder (default: r2t-demo)")
    demo.set_defaults(recipe="demo")
    for subparser in (study, demo):
        subparser.add_argument("--modes", nargs="+", action=SplitArgs, help="base, reasoning or both, as A,B")
        subparser.add_argument("--repeats", type=int, help="samples per problem, for every task")
        subparser.add_argument("--dry-run", action="store_true", help="check everything and print the plan")
        _add_run_flags(subparser)

    report = add("report", _report, "Report on what is finished of studies, or on lm-eval runs.")
    report.add_argument(
        "folders", nargs="+", type=_path, metavar="FOLDER", help="studies, or lm_eval outputs with the baseline first"
    )
    report.add_argument("--output", required=True, type=_path, help="the folder to write the report into")

    setup = add("setup-bigcodebench", _setup_bigcodebench, "Build the environment that runs BigCodeBench's tests.")
    setup.add_argument("--minimal", action="store_true", help="only what this project's own tests need")
    return parser


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS, help="what runs the model (default: hf)")
    group = parser.add_argument_group("as in lm_eval")
    for name in ("--model_args", "--gen_kwargs", "--metadata"):
        group.add_argument(name, nargs="+", action=MergeDictAction, metavar="KEY=VALUE")
    for name in ("--system_instruction", "--include_path", "--device", "--batch_size"):
        group.add_argument(name)
    group.add_argument("--max_batch_size", type=int)
    group.add_argument("--limit", type=float)
    group.add_argument("--seed", type=seeds)
    group.add_argument("--confirm_run_unsafe_code", action="store_true", default=None)


def _run_flags(parsed: argparse.Namespace) -> dict[str, Any]:
    return {field.name: value for field in fields(RunOptions) if (value := getattr(parsed, field.name)) is not None}


def _task_specs(parsed: argparse.Namespace) -> list[TaskSpec]:
    sources = [source if is_hub_name(source) else str(_path(source)) for source in parsed.problems or []]
    names = [name for name in parsed.tasks or [] if not (sources and name == CUSTOM_TASK)]
    return [TaskSpec(name) for name in names] + [TaskSpec(CUSTOM_TASK, source) for source in sources]


def seeds(text: str) -> tuple[int, ...]:
    """One seed for all, or lm-eval's list of three or four."""
    values = tuple(int(value) for value in text.split(","))
    if len(values) not in (1, 3, 4) or not all(0 <= value < 2**32 for value in values):
        raise ValueError(text)
    return values * len(DEFAULT_SEEDS) if len(values) == 1 else values + DEFAULT_SEEDS[len(values) :]


def _path(text: str) -> Path:
    return Path(text).expanduser()
