"""The task classes behind the r2t YAML files: avg@K over answers whose traces are removed."""

import difflib
import logging
from collections.abc import ItemsView, Iterable, KeysView, Sequence
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask
from PIL.Image import Image

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.settings import BUDGET_NAMES, budget_in, is_greedy
from r2t_lmeval.errors import R2TError, check_count
from r2t_lmeval.harness import patches  # noqa: F401  (With stock `hf`, this is what shortens our errors.)
from r2t_lmeval.harness.answers import BENCHMARK_FIELD, Generation, Response, describe_generation, final_answer
from r2t_lmeval.method.spec import MethodSpec
from r2t_lmeval.problems import IMAGE_PLACEHOLDER
from r2t_lmeval.scoring.benchmarks import get_benchmark
from r2t_lmeval.scoring.custom import CustomSettings
from r2t_lmeval.scoring.equivalence import group_votes, majority_score
from r2t_lmeval.scoring.grading import Grader

MAX_REPEATS = 4096
METADATA_KEYS = ("repeats", "problems", *CustomSettings.model_fields)

PACKAGE = Path(__file__).parents[1]
# All that can change a verdict.
GRADER_SOURCES = (
    "scoring/**/*.py",
    "scoring/**/*.txt",
    "problems.py",
    "harness/*task.py",
    "harness/answers.py",
    "engines/delimiters.py",
)
GRADER_LIBRARIES = ("math-verify", "latex2sympy2_extended", "antlr4-python3-runtime", "sympy", "mpmath")

logger = logging.getLogger(__name__)

Doc = dict[str, Any]  # lm-eval's word for a problem's fields.


class Docs(list[Doc]):
    """As much of a `datasets.Dataset` as lm-eval uses."""

    @property
    def features(self) -> Doc:
        return self[0]


class Scores(dict[str, object]):
    """A problem's metrics, and details that are only logged.

    lm-eval logs a result by `dict.update`, which reads the storage, and aggregates it by `items`.
    """

    def __init__(self, metrics: dict[str, object], details: dict[str, object]) -> None:
        super().__init__(metrics | details)
        self._metrics = metrics

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return self._metrics.keys()

    def items(self) -> ItemsView[str, object]:  # type: ignore[override]
        return self._metrics.items()


class R2TTask(ConfigurableTask):
    def __init__(self, config: dict[str, Any]) -> None:
        metadata = config["metadata"]
        _check_metadata_keys(metadata)
        repeats = metadata.get("repeats", config.get("repeats", 1))
        check_count("repeats", repeats, 1, MAX_REPEATS)
        problems = metadata.get("problems")
        self.benchmark = get_benchmark(config["dataset_name"], None if problems is None else str(problems), metadata)
        super().__init__(config={key: value for key, value in config.items() if key != "class"} | {"repeats": repeats})

    def download(self, *_: object, **__: object) -> None:
        problems = self.benchmark.load()
        self.dataset = {"test": Docs(row | {BENCHMARK_FIELD: self.benchmark.name} for row in problems)}
        self.config.metadata = self.config.metadata | {
            "grader": digest(_code_digest(), self.benchmark.grade and self.benchmark.grade.tolerance),
            "data": problems.record(),
            "merged_problems": problems.merged,
            "left_out_rows": problems.left_out,
        }
        # The alias names the task's row of results, so the score cannot be taken for the whole benchmark's.
        if problems.left_out:
            rows = len(problems) + problems.merged + problems.left_out
            self.config.task_alias = f"{self.config.task} ({problems.left_out} of {rows} rows left out)"
        if not problems.has_published_size:
            size = f"{len(problems)} problems, not the published {problems.published_size}"
            self.config.task_alias = f"{self.config.task} ({size})"
            logger.warning("%s has %s, and its results are labelled so.", problems.source.name, size)

    def set_config(self, key: str, value: Any, update: bool = False) -> None:
        """Let `--gen_kwargs` win over the YAML however it is spelt, and for every model alike."""
        if key == "generation_kwargs":
            budget = budget_in(value)
            value = {name: setting for name, setting in value.items() if name not in BUDGET_NAMES}
            if budget is not None:
                value["max_gen_toks"] = budget
            if is_greedy(value):
                value["do_sample"] = False
        super().set_config(key, value, update)

    def build_all_requests(self, **options: object) -> None:
        self.check_runnable()
        super().build_all_requests(**options | {"cache_requests": False})  # Its entries ignore data and settings.

    def check_runnable(self) -> None:
        """Raise, before any generation, if the scores would mean nothing."""
        if self.config.repeats > 1 and is_greedy(self.config.generation_kwargs):
            raise R2TError(
                f"{self.config.task}: greedy decoding would give {self.config.repeats} copies of one answer. "
                "Drop repeats, or sample with do_sample=true and a temperature above 0."
            )

    def apply_filters(self) -> None:
        for instance in self.instances:
            del instance.resps[self.config.repeats :]  # Several processes pad the last problem with more.
            end = self.config.metadata.get("think_end_token")
            instance.filtered_resps["none"] = [final_answer(text, instance.args[0], end) for text in instance.resps]

    def process_results(self, doc: Doc, results: Sequence[Any]) -> dict[str, Any]:
        if self.only_predicts:
            return {"bypass": None}
        responses = [results[0]] if isinstance(results[0], str) else results[0]
        answers = [final_answer(response) for response in responses]
        generations = [self.judge(doc, answer) | describe_generation(answer) for answer in answers]
        if self.benchmark.grade:
            _add_votes_and_cuts(generations, answers, doc, self.benchmark.grade)
        metrics = {"acc": fmean(generation["acc"] for generation in generations)}
        if all(isinstance(answer, Response) for answer in answers):
            metrics["tokens"] = fmean(generation["tokens"] for generation in generations)
            metrics["truncated"] = fmean(generation["finish_reason"] == "length" for generation in generations)
        if len(generations) > 1:
            metrics |= self._metrics_over_samples(generations)
        return Scores(metrics | self.more_metrics(doc, generations), {"generations": generations})

    def judge(self, doc: Doc, answer: str) -> Generation:
        """Return `acc`, and anything else worth logging about one answer."""
        grader = self.benchmark.grade
        assert grader is not None
        extracted = grader.extract(doc, answer)
        return {"acc": int(grader.accepts(doc, extracted)), "extracted": extracted}

    def more_metrics(self, doc: Doc, generations: list[Generation]) -> dict[str, object]:
        return {}

    def scoring_identity(self) -> str:
        """Changes with anything, apart from the model and the config, that could change a score."""
        return digest(self.config.metadata["grader"], self.config.metadata["data"]["digest"])

    def aggregation(self) -> dict[str, object]:
        return super().aggregation() | dict.fromkeys(self._reported_over_samples(), mean)

    def higher_is_better(self) -> dict[str, bool]:
        return super().higher_is_better() | dict.fromkeys(self._reported_over_samples(), True)

    @property
    def only_predicts(self) -> bool:
        """`--predict_only`."""
        return "bypass" in self._metric_fn_list

    def _reported_over_samples(self) -> list[str]:
        kinds = ["pass"] if self.benchmark.grade is None else ["pass", "maj"]  # Programs cannot be compared.
        return [f"{kind}@{self.config.repeats}" for kind in kinds] if self.config.repeats > 1 else []

    def _metrics_over_samples(self, generations: list[Generation]) -> dict[str, float]:
        verdicts = [generation["acc"] for generation in generations]
        metrics = {f"pass@{len(verdicts)}": float(any(verdicts))}
        if self.benchmark.grade is not None:
            metrics[f"maj@{len(verdicts)}"] = majority_score([each["vote"] for each in generations], verdicts)
        return metrics


class MathVisionTask(R2TTask):
    """MATH-Vision: an image with each problem, and accuracy by subject and level."""

    def download(self, *_: object, **__: object) -> None:
        super().download()
        # Out of the problems, which lm-eval hashes and logs as text.
        self._images = {problem["id"]: problem.pop("image") for problem in self.dataset["test"]}
        self._groups: list[str] = []

    def doc_to_text(self, doc: Doc, doc_to_text: object = None) -> str:
        return f"{IMAGE_PLACEHOLDER}{doc['prompt']}"

    def doc_to_image(self, doc: Doc, doc_to_image: object = None) -> list[Image]:
        return [self._images[doc["id"]]]

    def build_all_requests(self, **options: object) -> None:
        super().build_all_requests(**options)
        # Every process must report the same metrics, whichever problems are its share.
        evaluated = self.doc_iterator(limit=options.get("limit"), samples=options.get("samples"))
        self._groups = sorted({group for _, doc in evaluated for group in _groups_of(doc)})

    def more_metrics(self, doc: Doc, generations: list[Generation]) -> dict[str, Any]:
        accuracy = fmean(generation["acc"] for generation in generations)
        return dict.fromkeys(self._groups) | dict.fromkeys(_groups_of(doc), accuracy)

    def aggregation(self) -> dict[str, object]:
        return super().aggregation() | dict.fromkeys(self._groups, _mean_within_group)

    def higher_is_better(self) -> dict[str, bool]:
        return super().higher_is_better() | dict.fromkeys(self._groups, True)


def _groups_of(doc: Doc) -> list[str]:
    return ["acc_" + "_".join(doc["subject"].replace("-", " ").split()), f"acc_level_{doc['level']}"]


def _mean_within_group(scores: Sequence[float | None]) -> float:
    return fmean(score for score in scores if score is not None)


def _add_votes_and_cuts(generations: list[Generation], answers: list[str], doc: Doc, grader: Grader) -> None:
    """Log what the report needs for majority voting and for smaller budgets, so that it needs no grader."""
    is_right = cache(partial(grader, doc))
    votes = group_votes([generation["extracted"] for generation in generations], grader.tolerance)
    for generation, answer, vote in zip(generations, answers, votes, strict=True):
        generation["vote"] = vote
        if isinstance(answer, Response):
            generation["right_when_cut"] = [budget for budget, text in answer.cut_answers().items() if is_right(text)]


@cache
def _code_digest() -> str:
    """A digest of the code that grades. Read once, so that it describes what this process has loaded."""
    # As text, so that a checkout with other line endings has the same digest.
    sources = sorted(path.read_text(encoding="utf-8") for pattern in GRADER_SOURCES for path in PACKAGE.glob(pattern))
    return digest(sources, [version(library) for library in GRADER_LIBRARIES])


def _check_metadata_keys(keys: Iterable[str]) -> None:
    """Refuse what looks like one of our keys misspelt. Others must pass, since the model's arguments are among them."""
    for key in set(keys).difference(METADATA_KEYS, MethodSpec.model_fields):
        is_ours = any(word in key.lower() for word in ("repeats", "problems", "column", "tolerance", "answer"))
        if meant := difflib.get_close_matches(key.lower(), METADATA_KEYS, n=1, cutoff=0 if is_ours else 0.82):
            raise R2TError(f"Unknown --metadata key {key!r}. Did you mean {meant[0]!r}?")
