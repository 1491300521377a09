"""Tokens per step when real traces are replayed through the drafter: `python -m benchmarks.drafting TRACES`."""

import argparse
from pathlib import Path

import torch

from benchmarks.traces import load_traces
from r2t_lmeval.engines.paged.drafting import DRAFT_TOKENS, HISTORY, Drafter


def tokens_per_step(problems: list[list[list[int]]], *, siblings: bool) -> float:
    """All traces advance together, as in a batch, so a sample sees only what its siblings have written so far."""
    traces = [torch.tensor([0] * HISTORY + trace + [0] * (DRAFT_TOKENS + 1)) for each in problems for trace in each]
    script = torch.nn.utils.rnn.pad_sequence(traces, batch_first=True)
    lengths = torch.tensor([len(trace) for each in problems for trace in each])
    owners = torch.tensor([index for index, each in enumerate(problems) for _ in each])
    salts = (owners if siblings else torch.arange(len(traces))) * 0x1234567
    drafter, written, steps = Drafter(int(lengths.sum()), torch.device("cpu")), torch.zeros_like(lengths), 0
    while len(rows := (written < lengths).nonzero()[:, 0]):
        history = script[rows[:, None], written[rows, None] + torch.arange(HISTORY + DRAFT_TOKENS + 1)]
        drafts, _ = drafter.propose(history[:, :HISTORY], salts[rows], DRAFT_TOKENS)
        counts = 1 + (drafts == history[:, HISTORY:-1]).cumprod(dim=1).sum(dim=1)
        drafter.learn(history, salts[rows], counts)
        written[rows] += counts
        steps += len(rows)
    return int(lengths.sum()) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    problems = load_traces(parser.parse_args().traces)
    print(f"{sum(len(trace) for each in problems for trace in each):,} tokens, {DRAFT_TOKENS} drafted per step")
    for siblings in (False, True):
        print(f"{'with siblings' if siblings else 'alone':<14}{tokens_per_step(problems, siblings=siblings):.3f}")


if __name__ == "__main__":
    main()
