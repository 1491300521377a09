"""One cell of a study: an ordinary lm-eval run, and the command that repeats it."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.api.task import Task
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager

from r2t_lmeval.analysis.runs import Run, load_run
from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import write_atomically
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.task import R2TTask
from r2t_lmeval.study.options import BACKENDS, DEFAULT_SEEDS
from r2t_lmeval.study.processes import on_first_process
from r2t_lmeval.study.task_loading import LoadedTask, load_tasks

STAMP = ".inputs"  # A digest of all that the finished cell depends on.
SEED_NAMES = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")
DATE = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?"  # As lm-eval puts it in the names of a run's files.
RESULTS_FILE = re.compile(rf"results_{DATE}\.json")
RUN_FILE = re.compile(rf"{RESULTS_FILE.pattern}|(?:samples|official)_.+_{DATE}\.jsonl")


@dataclass(frozen=True)
class CellRun:
    loaded: LoadedTask
    model_args: dict[str, object]
    folder: Path

    def command(self, output: Path) -> str:
        spec, options = self.loaded.spec, self.loaded.options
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
        words = ["lm_eval"]
        for name, value in flags.items():
            if value:
                words += [f"--{name}", str(value)]
        words += ["--apply_chat_template", "--log_samples"]
        if options.confirm_run_unsafe_code:
            words.append("--confirm_run_unsafe_code")
        return shlex.join(words)

    def finished_run(self, model: PrimedLM) -> Run | None:
        """The run in the folder, if it is whole and is the very one that `model` would make now."""
        stamp, path = self._stamp(model, self.loaded.task), self.folder / STAMP
        if not stamp or not path.is_file() or path.read_bytes() != stamp.encode():
            return None
        return _whole_run(self.folder)

    def run(self, model: PrimedLM) -> tuple[str, str | None]:
        """Put a new run in the folder. Return the name of its results file, and the mode that it recorded."""
        spec, options = self.loaded.spec, self.loaded.options
        task = load_tasks(spec, options)[spec.task]  # Afresh, since a run changes its task.
        stamp = self._stamp(model, task)
        partial = self.folder.with_name(f".{self.folder.name}.partial")
        tracker = EvaluationTracker(output_path=str(partial / "results.json"))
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

        def save() -> tuple[str, str | None]:
            shutil.rmtree(partial, ignore_errors=True)
            results["config"]["model"] = tracker.general_config_tracker.model_source = BACKENDS[options.backend]
            samples = results.pop("samples")
            try:
                tracker.save_results_aggregated(results, samples)
                tracker.save_results_samples(spec.task, samples[spec.task])
                name = next(partial.glob("results_*.json")).name
                self._replace_run(partial, stamp)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return name, results["config"]["r2t"]["mode"]

        return on_first_process(save)

    def _replace_run(self, source: Path, stamp: str) -> None:
        """Other files in the folder are the user's, and stay. The stamp goes first and comes back last."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / STAMP).unlink(missing_ok=True)
            for path in _named(self.folder, RUN_FILE):
                path.unlink()
            for path in sorted(source.iterdir(), key=lambda path: path.suffix == ".json"):  # Samples before results.
                path.replace(self.folder / path.name)
        except OSError as error:
            raise R2TError(
                f"Cannot replace the run in {self.folder}: {error.strerror}. Fix that and run the same command again: "
                "no generation is lost."
            ) from error
        write_atomically(self.folder / STAMP, stamp)

    def _stamp(self, model: PrimedLM, task: Task) -> str:
        """Other tasks and a user's function can change unseen. Their cells have none, and so are scored again."""
        if not isinstance(task, R2TTask) or model.method.function:
            return ""
        checkpoint = model.pipeline.cache.model_keys[:1], model.builder.chat.template, model.generation_config.to_dict()
        config = re.sub(r" at 0x[0-9a-f]+", "", str(task.dump_config()))  # Functions show their addresses.
        asked = self.command(Path()), model.builder.spec.record()
        return digest(version("r2t-lmeval"), asked, checkpoint, config, task.scoring_identity())


def _whole_run(folder: Path) -> Run | None:
    results = _named(folder, RESULTS_FILE)
    try:
        return load_run(results[0]) if len(results) == 1 else None
    except R2TError:
        return None


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.iterdir() if pattern.fullmatch(path.name)]


def _as_argument(values: dict[str, object]) -> str:
    """As `key=value,...` where lm-eval would read that back unchanged, and as JSON otherwise."""
    plain = all(re.fullmatch(r"[\w./@+-]+", str(value)) and value is not None for value in values.values())
    return ",".join(f"{name}={value}" for name, value in values.items()) if plain else json.dumps(values, default=str)
