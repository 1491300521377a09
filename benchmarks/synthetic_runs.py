"""Made-up lm-eval output folders, in the format that hf-r2t writes, for timing and testing the analysis."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from r2t_lmeval.analysis.manifest import BASELINE, R2T, Cell, Manifest, Status
from r2t_lmeval.analysis.runs import find_results
from r2t_lmeval.method.spec import CONTROLS

Line = dict[str, Any]  # Of a samples file.

DATE = "2026-01-02T03-04-05.678901"
SAMPLING = {"do_sample": True, "max_gen_toks": 32768, "until": [], "temperature": 0.6, "top_p": 0.95, "top_k": 20}
ACCURACY = {"metric": "acc", "aggregation": "mean"}
IDENTITY = {"config": {"rms_norm_eps": 1e-6}, "compute_dtype": "bfloat16", "adapters": "", "custom_code": ""}
CONDITIONS: dict[str, dict[str, Any]] = {
    BASELINE: {},
    R2T: {"primer": "rotated", "solver": "nearest"},
    "solver=svd": {"primer": "rotated", "solver": "svd"},
    **{primer: {"primer": primer} for primer in ("soft", "mean", "random", "empty")},
    "nothinking": {"rotation": "none", "think_text": "Done."},
    "cot": {"rotation": "none", "system_instruction": "Think step by step."},
    "hot": {"rotation": "none", "gen_kwargs": {"temperature": 1.0}},
}


def sample_lines(
    correct: ArrayLike, *, trace: str = "Thinking.", answer: str = "An answer.", preamble: str = "", tests: str = ""
) -> Iterator[Line]:
    """One line per row of `correct`, which holds a 0 or 1 for each of a problem's samples."""
    for doc_id, marks in enumerate(np.asarray(correct, dtype=int).tolist()):
        prompt = f"{preamble}What is {doc_id} times 7?"
        answers = [f"{answer} It is {doc_id * 7 + 1 - mark}." for mark in marks]
        metrics = {"acc": fmean(marks), "tokens": len(trace) // 4, "truncated": 0.0}
        ending = {"trace": trace, "tokens": metrics["tokens"], "finish_reason": "stop", "right_when_cut": []}
        yield {
            "doc_id": doc_id,
            "doc": {"id": str(doc_id), "problem": prompt, "prompt": prompt, "answer": str(doc_id * 7), "test": tests},
            "target": str(doc_id * 7),
            "arguments": {"gen_args_0": {"arg_0": f"<user>{prompt}<assistant>", "arg_1": SAMPLING}},
            "resps": [answers],
            "filtered_resps": [answers],
            "filter": "none",
            "metrics": list(metrics),
            **metrics,
            "generations": [
                {"acc": mark, "extracted": str(doc_id * 7 + 1 - mark), "vote": mark, **ending} for mark in marks
            ],
        }


def write_run(
    folder: Path, tasks: dict[str, Iterable[Line]], *, mode: str = "base", weights: str = "0123abcd", **r2t: Any
) -> Path:
    """Write a run under `folder`, as `--output_path folder` would, and return the path of its results file."""
    folder = folder / "org__model"
    folder.mkdir(parents=True, exist_ok=True)
    means, counts, repeats = {}, {}, {}
    for task, lines in tasks.items():
        values: dict[str, list[float]] = {}
        with (folder / f"samples_{task}_{DATE}.jsonl").open("w", encoding="utf-8") as file:
            for line in lines:
                file.write(json.dumps(line, ensure_ascii=False) + "\n")
                repeats[task] = len(line["resps"][0])
                for metric in line["metrics"]:
                    values.setdefault(f"{metric},{line['filter']}", []).append(line[metric])
        means[task] = {key: fmean(numbers) for key, numbers in values.items()}
        counts[task] = {"effective": max(map(len, values.values()))}
    sampling = {task: {**SAMPLING, "min_p": 0.0} for task in tasks}
    config = {"output_type": "generate_until", "generation_kwargs": SAMPLING, "metric_list": [ACCURACY]}
    results = {
        "results": means,
        "configs": {task: config | {"repeats": repeats[task]} for task in tasks},
        "n-samples": counts,
        "task_hashes": dict.fromkeys(tasks, "0"),
        "config": {
            "model": "hf-r2t",
            "model_args": {"pretrained": "org/model"},
            "model_weights": weights,
            "model_identity": {"weights": weights, **IDENTITY},
            "model_dtype": "torch.bfloat16",
            "r2t": {"mode": mode, "rotation": r2t.get("primer") and "r.safetensors", "sampling": sampling, **r2t},
        },
    }
    path = folder / f"results_{DATE}.json"
    path.write_text(json.dumps(results))
    return path


def write_cell(study: Path, task: str, mode: str, condition: str, lines: Iterable[Line], **recorded: Any) -> Cell:
    """`condition` is one of CONDITIONS, and `recorded` overrides what the run says of itself."""
    folder, arguments = f"{task}/{mode}-{condition}", CONDITIONS[condition]
    method = {name: value for name, value in arguments.items() if name != "rotation"}
    write_run(study / folder, {task: lines}, **{"mode": mode, "weights": study.name, **method, **recorded})
    finished = {
        "status": "finished",
        "folder": folder,
        "results": find_results(study / folder).name,
        "command": f"lm_eval --output_path {folder}",
    }
    return planned_cell(task, mode, condition).model_copy(update=finished)


def planned_cell(task: str, mode: str, condition: str, status: Status = "pending") -> Cell:
    arguments = CONDITIONS[condition]
    fields = {"task": task.removeprefix("r2t_"), "lm_eval_task": task, "mode": mode, "condition": condition}
    control = arguments.get("primer") in CONTROLS or arguments.get("rotation") == "none"
    return Cell.model_validate(fields | {"arguments": arguments, "control": control, "status": status})


def write_manifest(study: Path, cells: list[Cell], **fields: Any) -> None:
    defaults = {"name": study.name, "models": {cell.mode: f"org/{study.name}" for cell in cells}}
    Manifest.model_validate(defaults | fields | {"cells": cells}).save(study)
