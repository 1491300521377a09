import pytest
import tiny
import torch

from benchmarks.drafting import tokens_per_step
from benchmarks.traces import load_traces
from r2t_lmeval.engines.paged.draft_policy import RETRY_EVERY, DraftPolicy
from r2t_lmeval.engines.paged.drafting import HISTORY, Drafter

GIGABYTE = 10**9


def teach(drafter, tokens, problem):
    for end in range(len(tokens)):
        history = ([0] * HISTORY + tokens)[end : end + HISTORY + 1]
        drafter.learn(torch.tensor([history]), torch.tensor([problem]), torch.tensor([1]))


def guess(drafter, recent, problem, count=1):
    return drafter.propose(torch.tensor([([99] * HISTORY + recent)[-HISTORY:]]), torch.tensor([problem]), count)[
        0
    ].tolist()


def test_the_longest_known_suffix_wins_then_the_commonest_continuation():
    drafter = Drafter(1000, torch.device("cpu"))
    teach(drafter, [1, 2, 7, 8, 9, 3, 2, 5, 4, 2, 5, 6, 2, 5, 6, 6, 2, 4], problem=1)
    assert guess(drafter, [1, 2], problem=1, count=3) == [7, 8, 9]
    assert guess(drafter, [2], problem=1) == [5]
    assert guess(drafter, [1, 2], problem=2) != [7]


def test_the_table_stays_small():
    assert Drafter(240 * 32768, torch.device("meta"))._entries.nbytes < 70e6


@pytest.mark.slow
def test_real_traces_give_the_promised_tokens_per_step(shared, hub_model):
    problems = load_traces(shared / "speed" / "traces.jsonl", hub_model(tiny.SMOLLM))
    assert tokens_per_step(problems, siblings=False) >= 1.5
    assert tokens_per_step(problems, siblings=True) >= 1.7


def drafted_share(sequences, cache_bytes, tokens_per_step, policy=None):
    policy, drafted = policy or DraftPolicy(8 * GIGABYTE), []
    for _ in range(20 * RETRY_EVERY):
        drafted.append(policy.draft_tokens(sequences, cache_bytes) > 0)
        if drafted[-1]:
            policy.observe(sequences, sequences * tokens_per_step)
    return sum(drafted[-640:]) / 640


def test_the_policy_drafts_only_where_it_pays():
    assert drafted_share(30, 36 * GIGABYTE, 1.5) == 1
    assert drafted_share(256, 8 * GIGABYTE, 1.5) < 0.02
    assert drafted_share(30, 36 * GIGABYTE, 1.05) < 0.02


def test_the_policy_notices_when_drafts_start_to_pay():
    policy = DraftPolicy(8 * GIGABYTE)
    assert drafted_share(4, GIGABYTE, 1.0, policy) < 0.02
    assert drafted_share(4, GIGABYTE, 1.8, policy) == 1
