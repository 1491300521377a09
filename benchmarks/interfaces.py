"""Time each command and Python call at the usual size and at ten times that: `python -m benchmarks.interfaces`."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from r2t_lmeval import Rotation, embed, fit, generate, load, match_rows, primed
from r2t_lmeval.demo.arithmetic import KINDS, draw_exercise
from r2t_lmeval.method.rotation import Origin, Provenance

MODEL = Path(__file__).parents[1] / "r2t_lmeval" / "demo" / "model"
ROTATION = Path(__file__).parents[1] / "rotations" / "demo-reasoning.safetensors"
PAPER_ROWS, PAPER_WIDTH, PROBLEMS, BUDGET = 120, 5376, 40, 128
# Between them, these use every method argument that changes the text or the vector.
TREATMENTS: dict[str, dict[str, Any]] = {
    "think_text, answer_text": {"think_text": "Done.", "answer_text": "So", "rotation": None},
    "think_budget, waits": {"think_budget": 96, "waits": 1, "rotation": None},
    "drop_outliers": {"drop_outliers": 8, "rotation": str(ROTATION)},
}
# A small parent, since a child's peak memory counts from that of the process that started it.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def show(name: str, seconds: float, peak: float) -> None:
    print(f"{name:<52}{seconds:>8.2f} s{peak / 1e6:>8.0f} MB", flush=True)


def time_command(name: str, program: str, *arguments: object) -> None:
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    show(name, *map(float, subprocess.check_output([sys.executable, "-c", MEASURE, *command]).split()))


def time_call(name: str, call: Callable[[], object]) -> None:
    """Memory is what Python and NumPy allocate, in a second run, since tracing slows the first."""
    began = time.perf_counter()
    call()
    seconds = time.perf_counter() - began
    tracemalloc.start()
    call()
    show(name, seconds, tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()


def time_rotations(folder: Path, rows: int) -> None:
    pairs = np.random.default_rng(0).standard_normal((2, rows, PAPER_WIDTH))
    origins = [Origin(str(row % 4), str(row)) for row in range(rows)]
    provenance = Provenance("model", {}, "model", "base", "<think>", "</think>", "", [], origins)
    time_call(f"Rotation.fit and apply, {rows} x {PAPER_WIDTH}", lambda: Rotation.fit(*pairs).apply(pairs[0]))
    Rotation.fit(*pairs, provenance=provenance).save(folder / "rotation", overwrite=True)
    time_command(f"r2t inspect, {rows} x {PAPER_WIDTH}", "r2t", "inspect", folder / "rotation")


def write_problems(folder: Path, count: int) -> list[Path]:
    rng, files = random.Random(0), [folder / f"{kind}.jsonl" for kind in KINDS]
    for kind, file in zip(KINDS, files, strict=True):
        exercises = [draw_exercise(kind, rng) for _ in range(count)]
        file.write_text("".join(json.dumps({"problem": e.problem, "answer": e.answer}) + "\n" for e in exercises))
    return files


def time_commands(files: list[Path], problems: int, output: Path) -> None:
    budget = "--gen_kwargs", f"max_gen_toks={BUDGET}"
    inputs = "--model", MODEL, "--problems", *files
    fitting = *inputs, "--problems_per_task", problems, "--output", output / "rotation"
    time_command(f"r2t fit, {3 * problems} problems", "r2t", "fit", *fitting, *budget)
    probe = *inputs, "--rotation", output / "rotation", "--use_cache", output / "probe"
    time_command(f"r2t probe, {3 * problems} problems", "r2t", "probe", *probe)

    task = "--tasks", "r2t_custom", "--metadata", json.dumps({"problems": str(files[0]), "repeats": 4})

    def time_lm_eval(name: str, model: str, arguments: dict[str, Any], *flags: object, budget: int = BUDGET) -> None:
        model_args = json.dumps({"pretrained": str(MODEL), **arguments})
        run = "--model", model, "--model_args", model_args, *task, "--gen_kwargs", f"max_gen_toks={budget}", *flags
        log = "--apply_chat_template", "--log_samples", "--output_path", output / name
        time_command(f"lm_eval, {problems} x 4: {name}", "lm_eval", *run, *log)

    primer, cache = {"rotation": str(ROTATION)}, ("--use_cache", output / "cache")
    time_lm_eval("hf", "hf", {}, "--batch_size", 64)  # Its default of 1 would be far slower.
    time_lm_eval("hf-r2t", "hf-r2t", primer)
    time_lm_eval("a budget of 32, cached", "hf-r2t", primer, *cache, budget=32)
    time_lm_eval(f"raised to {BUDGET}", "hf-r2t", primer, *cache)
    for name, arguments in TREATMENTS.items():
        time_lm_eval(name, "hf-r2t", arguments)
    runs = output / "hf", output / "hf-r2t"
    time_command("  r2t compare on the first two", "r2t", "compare", *runs)
    time_command("  r2t report on them", "r2t", "report", *runs, "--output", output / "runs-report")

    recipe = {"model": str(MODEL), "tasks": [{"problems": str(file)} for file in files], "repeats": 4}
    (output / "recipe.yaml").write_text(json.dumps(recipe))
    study = "study", output / "recipe.yaml", "--output", output / "study", *budget
    time_command(f"r2t study --dry-run, {3 * problems} problems", "r2t", *study, "--dry-run")
    time_command(f"r2t study, {3 * problems} problems x 4 x 4 modes", "r2t", *study)
    time_command("  the same again, finished", "r2t", *study)
    time_command("  r2t report on it", "r2t", "report", output / "study", "--output", output / "report")
    time_call("  load on it", partial(load, output / "study"))


def time_calls(file: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    problems = [json.loads(line)["problem"] for line in file.read_text().splitlines()]
    prompts = [f"{problem}\n\nPut your final answer within \\boxed{{}}." for problem in problems]
    rotation = Rotation.load(ROTATION)

    def prime_each() -> None:
        for prompt in prompts:
            with primed(model, tokenizer, prompt, rotation) as inputs:
                model.generate(**inputs, max_new_tokens=1)

    time_call(f"fit, {len(prompts)} problems", partial(fit, model, tokenizer, file, problems_per_task=len(prompts)))
    time_call(f"generate, {len(prompts)} prompts", partial(generate, model, tokenizer, prompts, rotation))
    for name, arguments in TREATMENTS.items():
        time_call(f"  {name}", partial(generate, model, tokenizer, prompts, max_new_tokens=BUDGET, **arguments))
    time_call(f"embed, {len(prompts)} prompts", partial(embed, model, tokenizer, prompts))
    time_call(f"match_rows, {len(prompts)} problems", partial(match_rows, rotation, problems))
    time_call(f"primed, one token each for {len(prompts)} prompts", prime_each)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        time_command("r2t --help", "r2t", "--help")
        time_command("r2t demo", "r2t", "demo", "--output", Path(folder) / "demo")
        for scale in (1, 10):
            time_rotations(Path(folder), PAPER_ROWS * scale)
        for scale in (1, 10):
            files = write_problems(Path(folder), PROBLEMS * scale)
            time_commands(files, PROBLEMS * scale, Path(folder) / f"scale-{scale}")
            time_calls(files[0])


if __name__ == "__main__":
    main()
