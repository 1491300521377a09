"""`hf-r2t` with only the model named against stock `hf`, on real problems: `python -m benchmarks.cpu -h`."""

import argparse
import json
import logging
import multiprocessing
import platform
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoConfig

from r2t_lmeval import Rotation
from r2t_lmeval.harness.model import R2TLM
from r2t_lmeval.scoring.extraction import BOX_INSTRUCTION

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}  # The r2t tasks' own.


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int
    tokens: int

    def __str__(self) -> str:
        speed = f"{self.tokens / self.seconds:>9.2f} a second"
        return f"{self.seconds:>9.2f} s{self.tokens:>7} tokens{speed}{self.peak_bytes / 1e9:>6.1f} GB"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "problems", type=Path, help="JSON Lines with a `question` or `problem` in each, such as GSM8K's"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--thinking", action="store_true", help="Reasoning mode; the default is Base mode")
    parser.add_argument("--count", type=int, nargs="+", default=[24], help="how many problems, for each comparison")
    parser.add_argument("--skip", type=int, default=0, help="begin after this many")
    parser.add_argument("--budget", type=int, default=256, help="max_gen_toks")
    parser.add_argument("--greedy", action="store_true", help="so that all write the same; the default is to sample")
    parser.add_argument(
        "--stock-dtype", nargs="*", default=["bfloat16", "float32"], help="give none to leave stock out"
    )
    parser.add_argument("--stock-batch", type=int, nargs="+", help="default: all the problems in one batch")
    parser.add_argument("--priming", action="store_true", help="also time a primed run")
    return parser.parse_args()


def describe_cpu() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    name = f"{facts['model name']} (family {facts['cpu family']})" if "cpu family" in facts else platform.machine()
    instructions = "with" if torch.cpu._is_avx512_bf16_supported() else "without"
    return f"{name}, {instructions} bfloat16 instructions, {torch.get_num_threads()} threads, torch {torch.__version__}"


def measure(kind: type[HFLM], arguments: dict[str, object], count: int, options: argparse.Namespace) -> Timing:
    """Load a model, and time its answers. Packing is counted, and reading the checkpoint from the disk is not."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with options.problems.open(encoding="utf-8") as lines:
        rows = map(json.loads, islice(lines, options.skip, options.skip + count))
        questions = [f"{row.get('question') or row['problem']}\n\n{BOX_INSTRUCTION}" for row in rows]
    model = kind(options.model, device="cpu", chat_template_args={"enable_thinking": options.thinking}, **arguments)
    for weights in model.model.parameters():
        weights.data.sum()
    prompts = [model.apply_chat_template([{"role": "user", "content": question}]) for question in questions]
    settings = {"max_gen_toks": options.budget, "until": [], **({"do_sample": False} if options.greedy else SAMPLING)}
    requests = [Instance("generate_until", {}, (text, settings), 0, ("cpu", n, 1)) for n, text in enumerate(prompts)]
    stock_lengths = [] if kind is R2TLM else _count_tokens(model)
    torch.manual_seed(0)
    began = time.perf_counter()
    answers = model.generate_until(requests, disable_tqdm=True)
    seconds = time.perf_counter() - began
    tokens = sum(stock_lengths) or sum(len(answer.completion.tokens) for answer in answers)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)
    return Timing(seconds, peak, tokens)


def _count_tokens(stock: HFLM) -> list[int]:
    """A list that will receive each answer's number of tokens, with its end token and without its padding."""
    lengths, generate = [], stock._model_generate
    ends = torch.tensor(np.hstack([stock.eot_token_id, stock.model.generation_config.eos_token_id or []]))

    def generate_and_count(context: torch.Tensor, **settings: object) -> torch.Tensor:
        ids = generate(context=context, **settings)
        is_end = torch.isin(ids[:, context.shape[1] :], ends).int()
        lengths.extend((is_end.cumsum(dim=1) == is_end).sum(dim=1).tolist())
        return ids

    stock._model_generate = generate_and_count
    return lengths


def measure_apart(kind: type[HFLM], arguments: dict[str, object], count: int, options: argparse.Namespace) -> Timing:
    """In a new process, so that no run inherits another's memory or kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, kind, arguments, count, options).result()


def main() -> None:
    options = parse_arguments()
    print(describe_cpu())
    for count in options.count:
        print(f"{options.model}{', thinking' * options.thinking}: {count} problems, budget {options.budget}")
        own = measure_apart(R2TLM, {"rotation": None}, count, options)
        print(f"{'hf-r2t':<24}{own}", flush=True)
        if options.priming:
            width = AutoConfig.from_pretrained(options.model).get_text_config().hidden_size
            rotation = Rotation.fit(*np.random.default_rng(0).standard_normal((2, 90, width)))
            print(f"{'hf-r2t, primed':<24}{measure_apart(R2TLM, {'rotation': rotation}, count, options)}", flush=True)
        for dtype, size in product(options.stock_dtype, {min(size, count) for size in options.stock_batch or [count]}):
            stock = measure_apart(HFLM, {"dtype": dtype, "batch_size": size}, count, options)
            ratio = (own.tokens / own.seconds) / (stock.tokens / stock.seconds)
            print(f"{f'hf, {dtype}, batch {size}':<24}{stock}   hf-r2t writes {ratio:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
