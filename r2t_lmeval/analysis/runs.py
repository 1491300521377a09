"""Reads one lm-eval output folder: its results file, and each task's samples as a table with a row per sample."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic_core import from_json  # Twice as fast as json, and it too reads the NaN that lm-eval can write.

from r2t_lmeval.engines.delimiters import FAMILIES
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import MEGABYTE, read_text
from r2t_lmeval.harness.record import RunRecord
from r2t_lmeval.method.spec import Mode
from r2t_lmeval.problems import problem_identity, statement

Json = dict[str, Any]

RESULTS_LIMIT = 256 * MEGABYTE
QUOTED_TEXT = 500_000  # Characters, for all that a report quotes of one task.
LONGEST_QUOTE, SHORTEST_QUOTE, LONGEST_TITLE = 6000, 300, 100
RERUN = "Copy the folder again, or repeat the run."
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
# `--output_path NAME.json` writes NAME_DATE.json in place of results_DATE.json.
RESULTS_NAME = re.compile(r"results_.+\.json|.+_\d{4}-\d\d-\d\dT[\d.-]+\.json")
ID_FIELD = re.compile(r"(.*[_ -])?(id|idx|index|uid|uuid)", re.IGNORECASE)
DTYPE_ALIASES = {"auto": None, "half": "float16", "float": "float32"}
WORD = re.compile(r"\w")
SHARES = ["truncated", "traced", "forced", "empty", "unboxed"]  # Of the samples: each is a flag in the table.
# The table's other columns hold Python's own objects, since copying texts into Arrow is slow.
COLUMN_TYPES = {
    **dict.fromkeys(["doc_id", "sample"], int),
    **dict.fromkeys(["acc", "tokens", "vote", *SHARES], float),
    **dict.fromkeys(["prompt_opens", "opened", "closed"], bool),  # What a stock model's text shows of a trace.
}

_identity = lru_cache(maxsize=4096)(problem_identity)  # A study has the same problems in every cell.


@dataclass(eq=False)
class Run:
    path: Path  # Of the results file.
    results: Json
    record: RunRecord | None  # None for a stock model.
    model_args: Json
    tasks: dict[str, TaskRun] = field(default_factory=dict)

    @property
    def config(self) -> Json:
        return self.results["config"]

    @property
    def model_type(self) -> str:
        """lm-eval's --model, or a class's name if the model was made in Python."""
        return str(self.results.get("model_source") or self.config.get("model"))

    @property
    def model(self) -> str:
        # Not the top-level model_name, which is random when the arguments name no model.
        names = (self.model_args[key] for key in ("pretrained", "model", "path") if key in self.model_args)
        return str(next(names, self.model_type))

    @property
    def identity(self) -> Json:
        """The fields of `ModelIdentity`. An older run, or one of stock vLLM, has at most its weights and a dtype."""
        recorded = (self.record and self.record.arithmetic) or self.config.get("model_dtype")
        dtype = str(recorded or self.model_args.get("dtype") or "auto").removeprefix("torch.")
        older = {"weights": self.config.get("model_weights"), "compute_dtype": DTYPE_ALIASES.get(dtype, dtype)}
        return self.config.get("model_identity") or older

    @property
    def backend(self) -> str:
        name = self.record.backend if self.record else self.model_type.lower()
        return "hf" if name.startswith(("hf", "huggingface")) else "vllm" if name.startswith("vllm") else name

    @property
    def mode(self) -> Mode | None:
        """None where a stock run left it to the chat template."""
        if self.record:
            return self.record.mode
        thinking = self.model_args.get("enable_thinking")
        return None if thinking is None else "reasoning" if is_on(thinking) else "base"

    @property
    def think_end_token(self) -> str | None:
        """What a stock model cuts its responses at: a delimiter, or a token's id."""
        token = self.model_args.get("think_end_token")
        return str(token).strip() if is_on(token) and not self.record else None

    @property
    def treatment(self) -> Json:
        """The method's arguments in force, with the rows used in place of a `max_pairs` that was never reached."""
        if not self.record or not self.record.treatment:
            return {}
        treatment: Json = self.record.treatment | ({"traces": self.record.traces} if self.record.traces else {})
        used = max((task.rows_used or 0 for task in self.record.tasks.values()), default=0)
        if 0 < used < treatment.get("max_pairs", 0):
            del treatment["max_pairs"]
            treatment["rows_used"] = used
        return treatment

    @property
    def settings(self) -> str:
        """All that it records of what determines its samples, under any name for the model and the rotation."""
        record = self.record.values("setup") | self.record.values("treatment") if self.record else {}
        return str([self.identity, self.identity["weights"] or self.model, record | {"rotation": None}])

    def continues(self, other: Run) -> bool:
        """Whether it gives the same treatment to other tasks. Each may have its own rotation."""
        ignored = {"rotation": None, "rows_used": None}
        return self.treatment | ignored == other.treatment | ignored and not self.tasks.keys() & other.tasks

    def describe(self) -> str:
        if not self.record:
            return f"{self.model_type}, {self.model}"
        return f"{self.backend}-r2t, {self.model}, {self.mode} mode, {arguments_text(self.treatment) or 'unprimed'}"


class TaskRun:
    """One task of a run. Metrics go by lm-eval's names for them, such as `acc,none`."""

    def __init__(self, run: Run, name: str, texts: str) -> None:
        self.run, self.name = run, name
        self.config: Json = run.results["configs"][name]
        self.metadata: Json = self.config.get("metadata") or {}
        self.generative = self.config.get("output_type", "generate_until") == "generate_until"
        self.reported = {key: value for key, value in run.results["results"][name].items() if "," in key}
        self.values: dict[str, dict[int, Any]] = {}  # Of each metric, by doc_id.
        # The date ties a samples file to its results file.
        self.path = run.path.with_name(f"samples_{name}_{run.path.stem.rpartition('_')[2]}.jsonl")
        if not self.path.exists() and run.results.get("task_hashes"):
            raise R2TError(f"{self.path} is missing: the run was stopped while saving, or a file was moved. {RERUN}")
        if not self.path.exists():
            raise R2TError(f"{run.path} has no per-problem results. Repeat the run with --log_samples.")
        expected = run.results["n-samples"][name]["effective"]
        share = QUOTED_TEXT // max(expected * (1 + 2 * self.config.get("repeats", 1)), 1)
        longest = {"none": 0, "quotes": min(max(share, SHORTEST_QUOTE), LONGEST_QUOTE), "whole": math.inf}[texts]
        self.samples = self._read(expected, longest)

    @cached_property
    def graded_by_us(self) -> bool:
        """Whether it is an r2t task, whichever model answered."""
        return bool(self.samples["acc"].notna().any())

    @cached_property
    def shows_delimiters(self) -> bool:
        """Whether a stock model's text has think delimiters, which are all that it leaves of its traces."""
        return not self.run.record and bool(self.samples[["prompt_opens", "opened", "closed"]].any(axis=None))

    def metric_entry(self, metric: str) -> Json:
        entries = self.config.get("metric_list") or []
        return next((entry for entry in entries if entry.get("metric") == metric.partition(",")[0]), {})

    def filter_steps(self, name: str) -> list[Json]:
        """The steps of a stock task's filter. One that lists no filter gets lm-eval's default."""
        listed = (entry["filter"] for entry in self.config.get("filter_list") or [] if entry["name"] == name)
        return next(listed, [{"function": "take_first"}])

    def is_mean(self, metric: str) -> bool:
        """Whether lm-eval's figure for `metric` is the mean of one number per problem."""
        mean, reported = self._mean(metric), self.reported.get(metric)
        if mean is None or not _is_number(reported) or self.metric_entry(metric).get("aggregation") == "median":
            return False
        return math.isclose(mean, self.reported[metric], rel_tol=1e-6, abs_tol=1e-6)

    def quote(self, offset: int) -> list[Json]:
        """The samples of the line at `offset`, with as much of their texts as a report ever quotes."""
        with self.path.open("rb") as file:
            file.seek(offset)
            return list(self._rows(from_json(file.readline()), offset, LONGEST_QUOTE))

    def _mean(self, metric: str) -> float | None:
        values = self.values.get(metric, {}).values()
        return math.fsum(values) / len(values) if values and all(map(_is_number, values)) else None

    def _read(self, expected: int, longest: float) -> pd.DataFrame:
        rows: list[Json] = []
        seen: dict[str, set[int]] = {metric.partition(",")[2]: set() for metric in self.reported}
        number = offset = 0
        try:
            with self.path.open("rb", buffering=MEGABYTE) as file:
                for number, raw in enumerate(file, start=1):
                    if not raw.isspace():
                        line = from_json(raw, cache_strings="keys")
                        doc_id, doc_ids = int(line["doc_id"]), seen.setdefault(line["filter"], set())
                        if doc_id in doc_ids:
                            raise R2TError(f"{self.path} holds problem {doc_id} twice (line {number}). {RERUN}")
                        doc_ids.add(doc_id)
                        rows += self._rows(line, offset, longest)
                        for name in (name for name in line["metrics"] if line.get(name) is not None):
                            self.values.setdefault(f"{name},{line['filter']}", {})[doc_id] = line[name]
                    offset += len(raw)
        except OSError as error:
            raise R2TError(f"Cannot read {self.path}: {error.strerror}. {RERUN}") from error
        except MALFORMED as error:
            raise R2TError(f"{self.path} is damaged or cut short at line {number}. {RERUN}") from error
        if (found := min(map(len, seen.values()), default=0)) < max(expected, 1):
            raise R2TError(f"{self.path} is cut short: it holds {found} of {expected} problems. {RERUN}")
        for metric, reported in self.reported.items():
            is_averaged = self.metric_entry(metric).get("aggregation") == "mean" and self._mean(metric) is not None
            if is_averaged and not self.is_mean(metric):
                raise R2TError(
                    f"The values of {metric} in {self.path} do not average to the {reported} in the results file, "
                    f"so one of the two has been changed. {RERUN}"
                )
        table = pd.DataFrame(sorted(rows, key=lambda row: row["doc_id"]), dtype=object)
        return table.astype({name: kind for name, kind in COLUMN_TYPES.items() if name in table})

    def _rows(self, line: Json, offset: int, longest: float) -> Iterator[Json]:
        """A row for each sample that a line's score rests on. What the run did not log is None."""
        generations = line.get("generations") or []
        graded = any("acc" in generation for generation in generations)
        count = len(generations) if graded else self._samples_kept(line["filter"])
        # Several processes pad the last request with surplus responses, which are never scored.
        responses = list(map(str, line["resps"][0][:count])) if self.generative else [""]
        prompt, filtered = str(line["arguments"]["gen_args_0"]["arg_0"]), line["filtered_resps"][0]
        shared = self._describe_problem(line) | {"offset": offset, "prompt_length": len(prompt)}
        shared["responses_hash"] = 0 if graded else hash(tuple(responses))
        shared["filtered_hash"] = 0 if graded else hash(str(filtered))
        asks_for_box = self.generative and "\\boxed" in prompt
        if longest:
            doc = line["doc"]
            title = str(doc.get("problem") or doc.get("question") or prompt)
            shared["title"] = title if len(title) <= LONGEST_TITLE else f"{title[:LONGEST_TITLE]}..."
            shared["prompt"] = _clipped(str(doc.get("prompt") or prompt), longest)
            shared["gold"] = _clipped(str(line["target"]), longest)
        for index, response in enumerate(responses):
            logged = generations[index] if index < len(generations) else {}
            answer, trace = response, logged.get("trace") or ""
            if graded and not self.run.record:  # The task has removed a stock model's trace.
                answer = str(filtered[index])
                trace = response.removesuffix(answer)
            ending = answer[-100:] if self.generative else str(line["resps"])
            is_ours, is_cut = "tokens" in logged, logged.get("finish_reason") == "length"
            row = shared | {
                "sample": index,
                "sample_hash": hash((shared["prompt_hash"], index, len(trace), len(answer), ending)),
                "acc": logged.get("acc"),
                "tokens": logged.get("tokens"),
                "truncated": is_cut if is_ours else None,
                "traced": bool(trace) if is_ours else None,
                "forced": logged.get("forced", False) if is_ours else None,
                "empty": not is_cut and not answer.strip() if self.generative else None,
                "unboxed": "\\boxed" not in answer if asks_for_box else None,
                "vote": logged.get("vote"),
                "right_when_cut": logged.get("right_when_cut"),
            }
            if not self.run.record:
                row["prompt_opens"] = any(family.ends_open(prompt) for family in FAMILIES)
                row["closed"] = any(family.close_marker in response for family in FAMILIES)
                row["opened"] = not row["closed"] and any(family.open_marker in response for family in FAMILIES)
            if longest:
                is_filtered = self.generative and not graded and count == 1 and filtered != response
                row["extracted"] = _clipped(str(filtered if is_filtered else logged.get("extracted") or ""), longest)
                row["answer"], row["trace"] = _clipped(answer, longest), _clipped(trace, longest)
                row["waits"] = _count_waits(trace) + _count_waits(answer)
                row["reconsiders"] = trace.count("et me reconsider") + answer.count("et me reconsider")
            yield row

    def _describe_problem(self, line: Json) -> Json:
        """What tells a line's problem from others. Hashes are never stored, so they are Python's own."""
        doc, requests, gold = line["doc"], line["arguments"].values(), str(line["target"]).strip()
        # A generation request's second argument is its settings; a log-likelihood request's is the text to score.
        names = ["arg_0"] if self.generative else ["arg_0", "arg_1"]
        prompt = "\n".join(str(request.get(name)) for request in requests for name in names)
        images = "".join(str(request["arg_2"]) for request in requests if request.get("arg_2"))
        # An image is logged as a hash or as a repr. Our tasks' `prompt` is the wording, which is compared separately.
        ignored = {"image", "images", "prompt"} if "problem" in doc else {"image", "images"}
        fields = {name: without_addresses(value) for name, value in doc.items() if name not in ignored}
        # Few-shot examples are drawn afresh for each listing, so there the document has to stand for the question.
        asked = self._without_labels(doc) if self.config.get("num_fewshot") else prompt
        return {
            "doc_id": int(line["doc_id"]),
            "filter": line["filter"],
            "problem": _identity(statement(doc) or without_addresses(fields)),
            "doc_hash": hash((frozenset(fields.items()), gold)),  # lm-eval's covers images' memory addresses.
            "image_hash": hash(images),
            "prompt_hash": hash(prompt),
            "asked_hash": hash((asked, images)),
            "question_hash": hash((_identity(asked, images), gold)),
        }

    def _without_labels(self, doc: Json) -> str:
        """A document less its row number and its answer, unless the task's wording uses them."""
        answer_field = str(self.config.get("doc_to_target")).strip("{} ") if self.generative else None
        labels = {name for name in doc if ID_FIELD.fullmatch(name) or name == answer_field}
        wording = str(self.config.get("doc_to_text"))
        unused = {name for name in labels if not re.search(rf"\b{re.escape(name)}\b(?!:)", wording)}
        return "\n".join(f"{name}={doc[name]}" for name in sorted(doc.keys() - unused))

    def _samples_kept(self, filter_name: str) -> int:
        """How many of a stock task's `repeats` its filter lets through to the score."""
        kept = self.config.get("repeats", 1)
        for step in self.filter_steps(filter_name):
            if step["function"] == "majority_vote":
                break
            if step["function"] == "take_first":
                return 1
            if step["function"] == "take_first_k":
                kept = min(kept, step["k"])
        return kept


def load_run(path: Path, texts: str = "none") -> Run:
    """Read the run at an --output_path, its model subfolder or a results file. `texts` is none, quotes or whole."""
    path = find_results(path.expanduser())
    text = read_text(path, RESULTS_LIMIT, "results file")
    try:
        results = json.loads(text)
        record, model_args = results["config"].get("r2t"), results["config"].get("model_args") or {}
        if isinstance(model_args, str):
            parts = [part.strip().partition("=") for part in model_args.split(",")]
            model_args = {name: value for name, _, value in parts if name}
        run = Run(path, results, RunRecord.from_json(record) if record else None, model_args)
        run.tasks = {name: TaskRun(run, name, texts) for name in results["configs"]}
    except MALFORMED as error:
        raise R2TError(f"{path} is damaged, cut short or not a results file of lm-eval. {RERUN}") from error
    if not run.tasks:
        raise R2TError(f"{path} holds no task. {RERUN}")
    return run


def find_results(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise R2TError(f"There is no folder {path}. Give the --output_path of an lm_eval run.")
    found = sorted(file for file in [*path.glob("*.json"), *path.glob("*/*.json")] if RESULTS_NAME.fullmatch(file.name))
    if not found:
        raise R2TError(
            f"{path} holds no results_*.json, so no run finished there. "
            "Give the --output_path of a finished `lm_eval --log_samples` run."
        )
    if len(found) > 1:
        listed = "".join(f"\n  {file}" for file in found)
        raise R2TError(f"{path} holds {len(found)} runs. Choose one by giving its results file instead:{listed}")
    return found[0]


def arguments_text(arguments: Json) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


def is_on(value: object) -> bool:
    """Read a model argument, which is text when the run was given its arguments as one string."""
    return str(value).lower() not in ("none", "false", "0", "")


def without_addresses(value: object) -> str:
    """As text, less the memory addresses that lm-eval logs with images and functions."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return re.sub(r" at 0x[0-9a-fA-F]+>", ">", text) if " at 0x" in text else text


def _count_waits(text: str) -> int:
    """Splitting is several times faster than searching for the word with a regular expression."""
    return sum(not WORD.match(rest) for rest in text.split("Wait")[1:])


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _clipped(text: str, longest: float) -> str:
    """Keep both ends: the start shows the primer's effect, and the end holds the answer."""
    if len(text) <= longest:
        return text
    half = int(longest) // 2
    return f"{text[:half]}\n\n[... {len(text) - 2 * half:,} characters left out ...]\n\n{text[-half:]}"
