"""Check and time the engines on a GPU, offline and with random weights: `python -m benchmarks.gpu [PART...]`."""

import argparse
import json
import logging
import operator
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from benchmarks.replay import replayed
from benchmarks.timed_runs import InvalidRun, Run, primed_requests, run_ours, time_stock
from benchmarks.traces import TOKENIZER, load_traces, made_up_traces
from benchmarks.workloads import H100_BANDWIDTH, SAMPLING, WORKLOADS, floor_bytes, load_endless_model
from r2t_lmeval.engines.auto import EngineOptions
from r2t_lmeval.engines.devices import describe_device, release_memory
from r2t_lmeval.engines.paged.stepper import EagerRunner, GraphRunner
from r2t_lmeval.engines.settings import Sampling
from r2t_lmeval.files import write_atomically

# For an H100. "Times stock" is stock's time over ours, and "times the floor" is ours over the floor's.
TARGETS = {
    ("short", "times stock"): (">=", 10),
    ("long", "times the floor"): ("<=", 1.25),
    ("drafting", "times the floor"): ("<=", 0.9),
    ("gemma", "times stock"): (">=", 7),
    ("overhead", "short, with drafting over without"): ("<=", 1.03),
    ("overhead", "many, with drafting over without"): ("<=", 1.03),
}
COMPARISONS = {">=": operator.ge, "<=": operator.le}
TOP_P = Sampling(SAMPLING.temperature, top_p=SAMPLING.top_p)
REHEARSED_REQUESTS, REHEARSED_TOKENS = 4, 12


@dataclass
class Bench:
    """What the parts run with. A rehearsal runs the same code on tiny models and workloads."""

    device: str
    rehearsal: bool
    bandwidth: float
    traces: list[list[list[int]]] | None
    note: Callable[[str, float], None]

    @property
    def fastest_runner(self) -> type[EagerRunner]:
        return EagerRunner if self.device == "cpu" else GraphRunner

    def load(self, shape: str) -> None:
        name = f"{shape}-tiny" if self.rehearsal else shape
        self.model, self.tokenizer = load_endless_model(name, self.device, "bfloat16")

    def lengths(self, workload: str) -> list[int]:
        lengths = WORKLOADS[workload]
        return [2 + length % REHEARSED_TOKENS for length in lengths[:REHEARSED_REQUESTS]] if self.rehearsal else lengths

    def time_ours(self, label: str, workload: str, *, drafting: bool = False, sampling: Sampling = SAMPLING) -> Run:
        """Random weights repeat nothing, so a run that drafts has its tokens replaced by those of traces."""
        lengths = self.lengths(workload)
        requests = primed_requests(self.model, self.tokenizer, lengths, sampling)
        options = EngineOptions("paged", "adaptive" if drafting else 0, keep_dtype=True)
        traces = self.traces or made_up_traces(len(lengths), max(lengths)) if drafting else None
        with replayed(requests, traces, len(self.tokenizer), self.model.device) if traces else nullcontext():
            run = run_ours(self.model, self.tokenizer, requests, options, self.fastest_runner)
        self.note(f"{label}, seconds", run.seconds)
        self.note(f"{label}, seconds of compiling", run.compile_seconds)
        self.note(f"{label}, tokens per second", sum(lengths) / run.seconds)
        self.note(f"{label}, tokens per step", run.tokens_per_step)
        self.note(f"{label}, preemptions", run.preempted)
        return run

    def compare_with_stock(self, *, cudnn: bool, ours: Run) -> None:
        label = "stock" if cudnn else "stock without cuDNN attention"
        seconds = time_stock(self.model, self.tokenizer, self.lengths("short"), cudnn=cudnn)
        self.note(f"{label}, seconds", seconds)
        self.note(f"times {label}", seconds / ours.seconds)
        self.note(f"times {label}, compiling included", seconds / (ours.seconds + ours.compile_seconds))

    def compare_with_floor(self, *, drafting: bool) -> None:
        self.load("qwen3-4b")
        floor = floor_bytes(self.model, self.lengths("long")) / self.bandwidth
        self.note("floor, seconds", floor)
        self.note("times the floor", self.time_ours("ours", "long", drafting=drafting).seconds / floor)


def check(bench: Bench) -> None:
    """Both runners give the tokens of `generate` in float32, also with drafting and preemption."""
    lengths = [100, 100, 3] if bench.rehearsal else [*[300] * 6, 150, 40, 3]
    for shape, sampling in [("qwen3-4b-tiny", TOP_P), ("gemma-4-e4b-tiny", Sampling(0.7, top_k=3))]:
        model, tokenizer = load_endless_model(shape, bench.device, "float32")
        requests = primed_requests(model, tokenizer, lengths, sampling)
        expected = run_ours(model, tokenizer, requests, EngineOptions("generate", generate_batch=32), None).tokens
        cramped = EngineOptions("paged", draft_tokens=3, cache_tokens=520 if bench.rehearsal else 1400)
        runners: list[type[EagerRunner]] = [EagerRunner, bench.fastest_runner]
        for runner in dict.fromkeys(runners):
            for label, options in [
                ("plain", EngineOptions("paged", draft_tokens=0)),
                ("drafting in a small cache", cramped),
            ]:
                run = run_ours(model, tokenizer, requests, options, runner)
                if run.tokens != expected:
                    raise InvalidRun(f"{shape}, {runner.__name__}, {label}: the tokens differ from those of generate.")
                bench.note(f"{shape}, {runner.__name__}, {label}, preemptions", run.preempted)


def short(bench: Bench) -> None:
    """Qwen3-4B's shape against stock `hf`."""
    bench.load("qwen3-4b")
    ours = bench.time_ours("ours", "short")
    for cudnn in (True, False):
        bench.compare_with_stock(cudnn=cudnn, ours=ours)


def long(bench: Bench) -> None:
    """Qwen3-4B's shape against the floor."""
    bench.compare_with_floor(drafting=False)


def drafting(bench: Bench) -> None:
    """The same, with drafting."""
    bench.compare_with_floor(drafting=True)


def gemma(bench: Bench) -> None:
    """Gemma-4 E4B's shape against stock `hf`."""
    bench.load("gemma-4-e4b")
    bench.compare_with_stock(cudnn=True, ours=bench.time_ours("ours", "short"))


def overhead(bench: Bench) -> None:
    """What drafting costs where it gains least, and what top-p costs without top-k."""
    bench.load("qwen3-4b")
    for workload in ("short", "many"):
        plain = bench.time_ours(workload, workload).seconds
        drafted = bench.time_ours(f"{workload} with drafting", workload, drafting=True).seconds
        bench.note(f"{workload}, with drafting over without", drafted / plain)
    bench.note(
        "many, top-p alone over top-k", bench.time_ours("many with top-p", "many", sampling=TOP_P).seconds / plain
    )


PARTS = {part.__name__: part for part in (check, short, long, drafting, gemma, overhead)}  # Most important first.


def run_part(name: str, options: argparse.Namespace) -> bool:
    """Run one part, writing each figure to the file as it comes. Other parts' entries stay."""
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    figures: dict[str, dict[str, object]] = {}
    entry = results[name] = {
        "status": "unfinished",
        "rehearsal": options.rehearse,
        "device": describe_device(options.device),
        "versions": {library.__name__: library.__version__ for library in (torch, transformers)},
        "traces": options.traces.name if options.traces else "made up",
        "figures": figures,
    }

    def save() -> None:
        write_atomically(options.output, json.dumps(results, indent=2) + "\n")

    def note(label: str, value: float) -> None:
        figures[label], verdict = {"value": value}, ""
        if (name, label) in TARGETS and not options.rehearse:
            sign, bound = TARGETS[name, label]
            is_met = COMPARISONS[sign](value, bound)
            figures[label] |= {"target": f"{sign} {bound}", "met": is_met}
            verdict = f"  (target {sign} {bound}: {'met' if is_met else 'MISSED'})"
        print(f"{name}: {label}: {value:,.2f}{verdict}", flush=True)
        save()

    save()
    began = time.perf_counter()
    try:
        traces = load_traces(options.traces, options.tokenizer) if options.traces else None
        PARTS[name](Bench(options.device, options.rehearse, options.bandwidth, traces, note))
        entry["status"] = "passed"
    except Exception as error:  # The other parts may still give their figures.
        traceback.print_exc()
        entry["status"] = f"failed: {error}"
    note("seconds in all", time.perf_counter() - began)
    return entry["status"] == "passed"


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:<10}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all, in the order below")
    parser.add_argument("--output", type=Path, default=Path("gpu-benchmark.json"))
    parser.add_argument("--rehearse", action="store_true", help="tiny models and workloads, on the CPU by default")
    parser.add_argument("--device", help="default: cuda")
    parser.add_argument("--bandwidth", type=float, default=H100_BANDWIDTH, help="bytes per second (default: an H100's)")
    parser.add_argument("--traces", type=Path, help="real traces to draft on, in place of made-up ones")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="for --traces")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Use any of: {', '.join(PARTS)}")
    options.device = options.device or ("cpu" if options.rehearse else "cuda")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the benchmark without one, add --rehearse")
    return options


def main() -> None:
    options = parse_arguments()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    failed = []
    for name in options.parts or PARTS:
        if not run_part(name, options):
            failed.append(name)
        release_memory()
    if failed:
        raise SystemExit(f"These parts failed: {', '.join(failed)}. {options.output} says why.")


if __name__ == "__main__":
    main()
