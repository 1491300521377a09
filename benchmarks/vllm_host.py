"""The CPU time that `vllm-r2t` adds to each generated token. It needs vLLM installed, but no GPU.

Real traces are replayed through our real engine, stop rules and progress bar. A stand-in takes the place of vLLM's
engine, and its own time is left out.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import transformers

from benchmarks.traces import TOKENIZER, load_traces
from r2t_lmeval.engines.delimiters import Delimiters
from r2t_lmeval.engines.protocol import Activity, Context, Request, StopRules
from r2t_lmeval.engines.sequence import Vocabulary
from r2t_lmeval.engines.settings import Sampling
from r2t_lmeval.engines.vllm.engine import VLLMEngine
from r2t_lmeval.method.pipeline import Progress

PROMPT_TOKENS, ROUNDS = 200, 3
QWEN, GEMMA = Delimiters("<think>\n", "\n</think>"), Delimiters("<|channel>thought\n", "\n<channel|>")
# The delimiters, whether the text is a trace, and the stop strings. An answer is watched for more than a trace is.
WORKLOADS = {
    "trace": (QWEN, True, ()),
    "answer, with stop strings": (QWEN, False, ("Question:", "</s>", "\n\n\n\n")),
    "answer, with Gemma's delimiters": (GEMMA, False, ()),
}


class Replay:
    """Stands in for vLLM's engine: each step gives the next token of every request."""

    def __init__(self, texts: list[list[int]]) -> None:
        self.seconds = 0.0
        self.renderer = SimpleNamespace(model_config=None, render_cmpl=lambda prompts: prompts)
        self.vllm_config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_batched_tokens=8192))
        self._texts = iter(texts)
        self._requests: dict[str, Iterator[int]] = {}

    def add_request(self, name: str, *_: object) -> str:
        self._requests[name] = iter(next(self._texts))
        return name

    def abort_request(self, names: list[str]) -> None:
        for name in names:
            del self._requests[name]

    def collective_rpc(self, _method: str) -> list[int]:
        return [0]

    def step(self) -> list[SimpleNamespace]:
        began = time.process_time()
        outputs = []
        for name, tokens in self._requests.items():
            written = SimpleNamespace(token_ids=[next(tokens)], cumulative_logprob=None)
            outputs.append(SimpleNamespace(request_id=name, finished=False, outputs=[written]))
        self.seconds += time.process_time() - began
        return outputs


def microseconds_per_token(
    tokenizer: transformers.PreTrainedTokenizerBase, texts: list[list[int]], workload: str
) -> float:
    delimiters, thinking, stop_strings = WORKLOADS[workload]
    context = Context(tuple(range(PROMPT_TOKENS)))
    requests = [
        Request(context, StopRules(len(text), (), stop_strings, delimiters, thinking, "none"), Sampling())
        for text in texts
    ]
    replay: Any = Replay(texts)
    model: Any = SimpleNamespace(compute_dtype="bfloat16")
    engine, activity = VLLMEngine(lambda _: replay, Vocabulary(tokenizer), model), Activity()
    progress = Progress("Generating", len(requests), lambda *_: None, hidden=False)
    began = time.process_time()
    with progress:
        engine.complete(requests, progress, activity)
    return (time.process_time() - began - replay.seconds) / activity.counters.tokens * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="JSON Lines with a list of `traces` per problem")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    texts = [text for problem in load_traces(arguments.traces) for text in problem]
    print(f"{len(texts)} requests, {sum(map(len, texts))} tokens; median of {ROUNDS} rounds")
    for workload in WORKLOADS:
        cost = median(microseconds_per_token(tokenizer, texts, workload) for _ in range(ROUNDS))
        print(f"{workload}: {cost:.1f} microseconds of CPU time per token")


if __name__ == "__main__":
    main()
