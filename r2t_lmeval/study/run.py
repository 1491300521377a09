"""`r2t study`: whatever is not done yet of a plan. Each cell is an ordinary lm-eval run, in a folder of its own."""

import fcntl
import json
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.utils import broadcast_object_list, get_int_from_env
from lm_eval import simple_evaluate
from lm_eval._cli.utils import key_val_to_dict
from lm_eval.api.task import Task
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from tqdm import tqdm

from r2t_lmeval.analysis.manifest import FILE_NAME, Status, condition_name
from r2t_lmeval.analysis.report import write_report
from r2t_lmeval.analysis.runs import load_run
from r2t_lmeval.digest import digest
from r2t_lmeval.engines.delimiters import Delimiters
from r2t_lmeval.engines.protocol import Completion, Listener, Request
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import write_atomically
from r2t_lmeval.harness import patches
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.task import R2TTask
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import Mode
from r2t_lmeval.study.options import BACKENDS, DEFAULT_SEEDS
from r2t_lmeval.study.plan import Plan, PlannedCell
from r2t_lmeval.study.recipe import FITTED, NONE, UNTREATED
from r2t_lmeval.study.tasks import KeptTraces, begin_run, collect_traces, fit_rotation, load_all, probe

FIT = "the fit's traces"
STAMP = ".inputs"  # A digest of all that the finished cell depends on.
SEED_NAMES = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")
DATE = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?"  # As lm-eval puts it in the names of a run's files.
RESULTS_FILE = re.compile(rf"results_{DATE}\.json")
RUN_FILE = re.compile(rf"{RESULTS_FILE.pattern}|(?:samples|official)_.+_{DATE}\.jsonl")
RANK_VARIABLES = ["RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK"]  # Those that accelerate reads.
BAR = "{percentage:3.0f}%|{bar:12}| {n_fmt} of about {total_fmt} tokens, {remaining} left: {desc}"
LEAST_LEFT = 0.25  # The share of a usual answer that an unfinished one is taken to need yet.


@dataclass(frozen=True)
class CellStatus:
    status: Status
    missing: int = 0  # The answers that the cache lacks.
    results: str | None = None  # A finished cell's results file.
    recorded_mode: str | None = None


class Study:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._manifest = plan.manifest()
        self._progress = plan.checkpoints.observer = StudyProgress()
        self._runs: dict[PlannedCell, CellRun] = {}

    def run(self) -> str | None:
        """Return the report's text, to the first of several processes."""
        plan = self._plan
        with _locked(plan.folder):
            # An earlier run's manifest and report stay until one of its cells may change.
            if not (plan.folder / FILE_NAME).exists():
                self._save_manifest()
            with patches.environment_described_once(), closing(plan.checkpoints), closing(self._progress):
                self._run_cells()
            return write_report(plan.folder) if is_first_process() else None

    def _run_cells(self) -> None:
        """The baselines and R2T first. Of two checkpoints the reasoning one leads, since a fit has loaded it."""
        recipe = self._plan.recipe
        for cell in self._plan.cells:
            self._record(cell, CellStatus("pending", cell.answers))
        traces = self._collect_traces() if self._plan.fit_tasks else None
        is_one_checkpoint = recipe.models["base"] == recipe.models["reasoning"]
        later: list[PlannedCell] = []
        for modes in [recipe.modes] if is_one_checkpoint else [[mode] for mode in reversed(recipe.modes)]:
            pending = [cell for mode in modes for cell in self._prepare(mode, traces)]
            self._save_manifest()
            for cell in (cell for cell in pending if cell.condition.is_main):
                self._run_cell(cell)
            others = [cell for cell in pending if not cell.condition.is_main]
            others.sort(key=lambda cell: recipe.conditions[cell.mode].index(cell.condition))
            later = others + later  # Those of the checkpoint that is loaded come first.
        for cell in later:
            self._run_cell(cell)

    def _collect_traces(self) -> KeptTraces:
        """These generations are the first samples of the Reasoning cells, which find them in the cache."""
        plan, tried = self._plan, sum(self._plan.fit_tasks.values())
        self._progress.expect(FIT, FIT, tried, plan.fit_tokens(plan.fit_tasks) / tried)
        model = plan.checkpoints.get("reasoning")
        with self._progress.running(FIT, FIT, model.world_size):
            return collect_traces(model, list(plan.fit_tasks), plan.recipe.file.problems_per_task)

    def _prepare(self, mode: Mode, traces: KeptTraces | None) -> list[PlannedCell]:
        """Settle the mode's rotations, note what needs no run, and return the cells that do."""
        cells = [cell for cell in self._plan.cells if cell.mode == mode]
        self._set_up(mode, cells, traces)
        statuses = _on_first_process(lambda: self._examine(mode, cells))
        for cell in cells:
            self._record(cell, statuses[cell.place])
        return [cell for cell in cells if statuses[cell.place].status == "pending"]

    def _set_up(self, mode: Mode, cells: Sequence[PlannedCell], traces: KeptTraces | None) -> None:
        """Put the mode's rotations in the folder, and load each condition once, so that edits do not change it."""
        plan, source = self._plan, self._plan.recipe.rotations[mode]
        model, model_args = plan.checkpoints.get(mode), plan.recipe.options.model_args
        paths, shared = {NONE: NONE}, {}
        for name in dict.fromkeys(cell.condition.rotation for cell in cells if cell.condition.rotation != NONE):
            rotation = fit_rotation(model, traces) if traces and name == FITTED else Rotation.load(name)
            path = f"rotations/{mode}-{rotation.digest[:12]}.safetensors"  # So an earlier one is never overwritten.
            rotation.save(plan.folder / path, overwrite=True)
            paths[name] = str(plan.folder / path)
            if name == source:
                self._manifest.rotations[mode], fitted = path, rotation.provenance
                # It brings its own delimiters, in which the baseline's traces must be looked for too.
                if fitted and Delimiters(fitted.think_open, fitted.think_close) != model.builder.delimiters:
                    own = {"think_open": fitted.think_open, "think_close": fitted.think_close}
                    shared = {key: text for key, text in own.items() if key not in model_args}
        date = model.builder.spec.chat_date
        for condition in plan.recipe.conditions[mode]:
            chosen: dict[str, Any] = {"rotation": paths[condition.rotation], **condition.method, **shared}
            method = plan.checkpoints.method(mode, **chosen)
            arguments = {"pretrained": plan.recipe.models[mode], "enable_thinking": mode == "reasoning"}
            arguments |= chosen | model_args | ({"chat_date": date.isoformat()} if date else {})
            for cell in (each for each in cells if each.condition is condition):
                self._runs[cell] = CellRun(cell, method, arguments, plan.folder / "cells" / cell.place)

    def _examine(self, mode: Mode, cells: list[PlannedCell]) -> dict[str, CellStatus]:
        """Return each cell's status, by its place, and put what the probe finds in the manifest."""
        get, statuses, probes = self._plan.checkpoints.get, {}, self._manifest.probes[mode]
        baseline: dict[str, list[Request]] = {}
        for options in dict.fromkeys(digest(cell.condition.options) for cell in cells):  # The baseline's come first.
            group = [cell for cell in cells if digest(cell.condition.options) == options]
            tasks = list({cell.label: cell.loaded for cell in group}.values())
            methods = {cell.condition.key: self._runs[cell].method for cell in group}
            begin_run(get(mode), tasks)
            baseline = baseline or {each.spec.label: each.requests(get(mode)) for each in tasks}
            for cell in group:
                model = get(mode, methods[cell.condition.key])
                statuses[cell.place] = self._runs[cell].cell_status(model, baseline[cell.label])
            unfinished = [cell.condition.key for cell in group if statuses[cell.place].missing]
            probes |= probe(get(mode), tasks, methods, only_saved=True)
            probes |= probe(get(mode), tasks, {key: methods[key] for key in unfinished})
        for condition in self._plan.recipe.conditions[mode]:
            places = [cell.place for cell in cells if cell.condition is condition and statuses[cell.place].missing]
            if places and (found := probes.get(condition.key)) and (warning := found.warning()):
                if found.derailed and not self._plan.recipe.file.run_derailed:
                    statuses |= dict.fromkeys(places, CellStatus("derailed"))
                    warning += " It is left out, unless the recipe has `run_derailed: true`."
                tqdm.write(f"{condition_name(mode, condition.name)} {warning}", file=sys.stderr)
        return statuses

    def _run_cell(self, cell: PlannedCell) -> None:
        model = self._plan.checkpoints.get(cell.mode, self._runs[cell].method)
        title = f"{cell.label}, {condition_name(cell.mode, cell.condition.name)}"
        with self._progress.running(cell, title, model.world_size):
            self._record(cell, self._runs[cell].run(model))
        self._save_manifest()

    def _record(self, cell: PlannedCell, found: CellStatus) -> None:
        plan, state = self._plan, {"status": found.status, "results": found.results}
        self._progress.expect(cell, (cell.label, cell.mode), found.missing, plan.length(cell.mode, cell.loaded)[0])
        if found.status == "finished":
            if cell.condition is UNTREATED and found.recorded_mode != cell.mode:  # A treatment may make it think.
                raise R2TError(
                    f"{plan.recipe.models['base']} wrote traces on {cell.label} although thinking was off, so it has "
                    "no Base mode. Give a variant that does not think as `model` and this one as `reasoning_model`, "
                    "or add `modes: [reasoning]` to the recipe."
                )
            command = self._runs[cell].command(plan.folder / "reruns" / cell.place)
            state |= {"folder": f"cells/{cell.place}", "command": command}
        self._manifest = self._manifest.with_cell(plan.entry(cell).model_copy(update=state))

    def _save_manifest(self) -> None:
        if is_first_process():
            self._manifest.save(self._plan.folder)


@dataclass(frozen=True)
class CellRun:
    cell: PlannedCell
    method: Method
    model_args: dict[str, object]
    folder: Path

    def cell_status(self, model: PrimedLM, baseline: list[Request]) -> CellStatus:
        """It is finished if its folder holds, whole, the very run that `model` would make now."""
        stamp, path = self._stamp(model, self.cell.loaded.task), self.folder / STAMP
        if stamp and path.is_file() and path.read_bytes() == stamp.encode():
            with suppress(R2TError, ValueError):
                (results,) = self._files(RESULTS_FILE)
                return CellStatus("finished", 0, results.name, load_run(results).mode)
        requests = self.cell.loaded.requests(model)
        if self.cell.condition is not UNTREATED and all(map(_is_same, requests, baseline, strict=True)):
            return CellStatus("same")
        saved = model.pipeline.complete(model.builder, requests, only_saved=True)
        return CellStatus("pending", missing=len(requests) - len(saved))

    def command(self, output: Path) -> str:
        spec, options = self.cell.loaded.spec, self.cell.loaded.options
        flags = {
            "model": BACKENDS[options.backend],
            "model_args": _as_argument(self.model_args),
            "tasks": spec.task,
            "gen_kwargs": _as_argument(options.gen_kwargs),
            "metadata": json.dumps(metadata) if (metadata := options.metadata | spec.metadata) else None,
            "system_instruction": options.system_instruction,
            "include_path": options.include_path and Path(options.include_path).absolute(),
            "limit": options.limit and f"{options.limit:g}",
            "seed": options.seed != DEFAULT_SEEDS and ",".join(map(str, options.seed)),
            **options.hardware,
            "output_path": output,
        }
        words = [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
        unsafe = ["--confirm_run_unsafe_code"] if options.confirm_run_unsafe_code else []
        return shlex.join(["lm_eval", *words, "--apply_chat_template", "--log_samples", *unsafe])

    def run(self, model: PrimedLM) -> CellStatus:
        """Put a new run in the folder."""
        spec, options = self.cell.loaded.spec, self.cell.loaded.options
        task = load_all([spec], options)[0].task  # Afresh, since a run changes its task.
        stamp = self._stamp(model, task)
        tracker = EvaluationTracker(output_path=f"{self.folder.parent}/.{self.folder.name}.partial/results.json")
        results = simple_evaluate(
            model=model,
            model_args=self.model_args,
            tasks=[task],
            task_manager=TaskManager(include_defaults=False),
            gen_kwargs=options.gen_kwargs,
            limit=options.limit,
            system_instruction=options.system_instruction,
            apply_chat_template=True,
            evaluation_tracker=tracker,
            confirm_run_unsafe_code=options.confirm_run_unsafe_code,
            **dict(zip(SEED_NAMES, options.seed, strict=True)),
            **options.hardware,
        )
        return _on_first_process(lambda: self._save(results, tracker, stamp))

    def _save(self, results: dict[str, Any], tracker: EvaluationTracker, stamp: str) -> CellStatus:
        """Other files in the folder are the user's, and stay. The stamp goes first and comes back last."""
        loaded, partial, samples = self.cell.loaded, patches.output_folder(tracker), results.pop("samples")
        results["config"]["model"] = tracker.general_config_tracker.model_source = BACKENDS[loaded.options.backend]
        shutil.rmtree(partial, ignore_errors=True)
        try:
            tracker.save_results_aggregated(results, samples)
            tracker.save_results_samples(loaded.spec.task, samples[loaded.spec.task])
            self.folder.mkdir(parents=True, exist_ok=True)
            for path in [self.folder / STAMP, *self._files(RUN_FILE)]:
                path.unlink(missing_ok=True)
            for path in sorted(partial.iterdir(), key=lambda path: path.suffix == ".json"):  # Samples before results.
                path.replace(self.folder / path.name)
        except OSError as error:
            raise R2TError(
                f"Cannot replace the run in {self.folder}: {error.strerror}. Fix that and run the same command again: "
                "no generation is lost."
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        write_atomically(self.folder / STAMP, stamp)
        return CellStatus("finished", 0, self._files(RESULTS_FILE)[0].name, results["config"]["r2t"]["mode"])

    def _stamp(self, model: PrimedLM, task: Task) -> str:
        """Other tasks, a user's function and custom code can change unseen, so their cells are always run again."""
        if not isinstance(task, R2TTask) or model.method.function or model.pipeline.model.custom_code:
            return ""
        checkpoint = model.pipeline.cache.model_keys[:1], model.builder.chat.template, model.generation_config.to_dict()
        config = re.sub(r" at 0x[0-9a-f]+", "", str(task.dump_config()))  # Functions show their addresses.
        asked = self.command(Path()), model.builder.spec.record()
        return digest(version("r2t-lmeval"), asked, checkpoint, config, task.scoring_identity())

    def _files(self, pattern: re.Pattern[str]) -> list[Path]:
        return [path for path in self.folder.iterdir() if pattern.fullmatch(path.name)]


class StudyProgress(Listener):
    """One bar for a whole study. It counts tokens, and each finished stage corrects the estimate for its kind."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, tuple[Hashable, int]] = {}  # Each stage's kind and its number of answers.
        self._lengths: dict[Hashable, float] = {}  # Of an answer of each kind, such as a task in a mode.
        self._processes, self._unfinished, self._length = 1, 0, 0.0  # These are of the running stage.
        self._unspent = 0.0  # Of the tokens that were expected of it.
        self._finished: list[int] = []  # The lengths of its answers.
        self._title, self._read = "", 0
        self._bar: tqdm | None = None  # Made at the first token, so that loading does not count as slow generation.

    def expect(self, stage: Hashable, kind: Hashable, answers: int, tokens_each: float) -> None:
        """Note a stage to come (a cell, or the fit's traces), or what is left of one."""
        self._waiting[stage] = kind, answers
        self._lengths.setdefault(kind, tokens_each)

    @contextmanager
    def running(self, stage: Hashable, title: str, processes: int) -> Iterator[None]:
        """Only this process's share is seen, and the others are taken to keep pace."""
        kind, self._unfinished = self._waiting.pop(stage)
        self._title, self._processes, self._length, self._finished = title, processes, self._lengths[kind], []
        self._unspent = self._unfinished * self._length
        yield
        self._lengths[kind], self._unfinished = fmean(self._finished or [self._length]), 0

    def read(self, tokens: int) -> None:
        self._read += tokens
        self.advance(0)

    def advance(self, tokens: int) -> None:
        tokens *= self._processes
        self._unspent -= tokens
        if self._bar is None:
            interval, hidden = 0.1 if sys.stderr.isatty() else 30, not is_first_process()
            options = {"unit_scale": True, "smoothing": 0, "delay": 0, "miniters": 0, "mininterval": interval}
            self._bar = tqdm(total=tokens + self.tokens_left(), bar_format=BAR, disable=hidden, **options)
        self._bar.total = self._bar.n + tokens + self.tokens_left()
        self._bar.set_description_str(f"{self._title or 'preparing'}; {self._read:,} read", refresh=False)
        self._bar.update(tokens)

    def finish(self, request: Request, completion: Completion) -> None:
        self._finished.append(len(completion.tokens))
        self._unfinished = max(self._unfinished - self._processes, 0)

    def tokens_left(self) -> float:
        most = self._unfinished * self._length
        waiting = sum(answers * self._lengths[kind] for kind, answers in self._waiting.values())
        return min(max(self._unspent, LEAST_LEFT * most), most) + waiting

    def close(self) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n + self.tokens_left()
            self._bar.close()


def _is_same(request: Request, baseline: Request) -> bool:
    """Whether the two read the same tokens, and sample, pause and stop alike. A template's own block is "none"."""
    rules = replace(request.rules, block="none") if request.rules.block == "closed" else request.rules
    ours = request.context.primer, request.context.tokens, rules, request.sampling, request.extras
    return ours == (None, baseline.context.tokens, baseline.rules, baseline.sampling, baseline.extras)


def _as_argument(values: dict[str, object]) -> str:
    """As `key=value,...` where lm-eval would read that back unchanged, and as JSON otherwise."""
    text = ",".join(f"{name}={value}" for name, value in values.items())
    is_plain = all(re.fullmatch(r"[\w./@+-]+", str(value)) for value in values.values())
    return text if is_plain and key_val_to_dict(text) == values else json.dumps(values, default=str)


def is_first_process() -> bool:
    """From the environment, since asking accelerate would set the processes up before the model has chosen how."""
    return get_int_from_env(RANK_VARIABLES, 0) == 0


def _on_first_process[Result](action: Callable[[], Result]) -> Result:
    """Run `action` once, and give every process its result or its error. A model must have been loaded."""
    try:
        outcome: object = action() if is_first_process() else None
    except R2TError as error:
        outcome = error
    (result,) = broadcast_object_list([outcome])
    if isinstance(result, R2TError):
        raise result
    return result


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other studies out of `folder`. The system drops the lock however the process ends."""
    if not is_first_process():
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    except OSError as error:
        raise R2TError(f"Cannot write to {folder}: {error.strerror}. Give --output another folder.") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise R2TError(f"Another study is running in {folder}. Wait for it, or use another --output.") from error
        except OSError as error:
            raise R2TError(
                f"The file system of {folder} has no locks ({error.strerror}), without which two studies could mix "
                "their results and damage the cache. Give --output a folder on another disk, or mount it with locks."
            ) from error
        yield
