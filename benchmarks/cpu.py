"""Stock `hf` in float32 against `hf-r2t` with only the model named, on real problems: `python -m benchmarks.cpu -h`."""

import argparse
import gc
import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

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
        return f"{self.seconds:>8.2f} s{self.tokens:>7} tokens{self.peak_bytes / 1e9:>6.1f} GB"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="JSON Lines with a `question` in each, such as GSM8K's test file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=24, help="how many problems")
    parser.add_argument("--skip", type=int, default=0, help="begin after this many")
    parser.add_argument("--budget", type=int, default=256, help="max_gen_toks")
    parser.add_argument("--greedy", action="store_true", help="so that all write the same; the default is to sample")
    parser.add_argument("--stock", type=int, nargs="*", default=[8, 12, 24], help="stock's batch sizes")
    parser.add_argument("--priming", action="store_true", help="also time what priming adds before the first token")
    return parser.parse_args()


def run(load: Callable[[], HFLM], questions: list[str], settings: dict[str, object]) -> Timing:
    """Load a model, and time its answers."""
    process, done, sizes = psutil.Process(), threading.Event(), [0]

    def watch_memory() -> None:
        while not done.wait(0.2):
            sizes.append(process.memory_info().rss)

    gc.collect()
    threading.Thread(target=watch_memory, daemon=True).start()
    model = load()
    prompts = [model.apply_chat_template([{"role": "user", "content": question}]) for question in questions]
    torch.manual_seed(0)
    requests = [Instance("generate_until", {}, (text, settings), 0, ("cpu", n, 1)) for n, text in enumerate(prompts)]
    began = time.perf_counter()
    answers = model.generate_until(requests, disable_tqdm=True)
    seconds = time.perf_counter() - began
    done.set()
    return Timing(seconds, max(sizes), sum(len(model.tok_encode(str(answer))) for answer in answers))


def main() -> None:
    options = parse_arguments()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with options.problems.open(encoding="utf-8") as lines:
        rows = map(json.loads, islice(lines, options.skip, options.skip + options.count))
        questions = [f"{row['question']}\n\n{BOX_INSTRUCTION}" for row in rows]
    print(f"{options.model}, {torch.get_num_threads()} threads: {len(questions)} problems, budget {options.budget}")

    # Base mode, where the model has modes, so that both return all that they write.
    shared = {"device": "cpu", "chat_template_args": {"enable_thinking": False}}
    ours = partial(R2TLM, options.model, **shared)
    settings = {"max_gen_toks": options.budget, "until": [], **({"do_sample": False} if options.greedy else SAMPLING)}
    own = run(partial(ours, rotation=None), questions, settings)
    print(f"{'hf-r2t':<24}{own}", flush=True)
    for size in options.stock:
        stock = run(partial(HFLM, options.model, dtype="float32", batch_size=size, **shared), questions, settings)
        ratio = (own.tokens / own.seconds) / (stock.tokens / stock.seconds)
        print(f"{f'hf, float32, batch {size}':<24}{stock}   hf-r2t writes {ratio:.2f} times as fast", flush=True)

    if options.priming:
        width = ours(rotation=None).pipeline.model.width
        rotation = Rotation.fit(*np.random.default_rng(0).standard_normal((2, 90, width)))
        first_token = settings | {"max_gen_toks": 1}
        primed, unprimed = (run(partial(ours, rotation=each), questions, first_token) for each in (rotation, None))
        added = primed.seconds - unprimed.seconds
        print(f"priming adds {added:.2f} s, {added / own.seconds:.1%} of the run")


if __name__ == "__main__":
    main()
