import pytest
import tiny
import torch
import transformers
from scipy.stats import chisquare

from r2t_lmeval.engines.sampling import BROKEN, GOLDEN_RATIO, choose_tokens, scramble
from r2t_lmeval.engines.settings import Sampling

PROMPTS = [f"Tell me about {'very ' * count}long things." for count in range(6)]


def test_the_mixer_is_splitmix64():
    mask, value = (1 << 64) - 1, 0x9E3779B97F4A7C15
    assert scramble(torch.tensor(value - (1 << 64))).item() & mask == 0xE220A8397B1DCDAF  # Its first output for seed 0.


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(
    "sampling",
    [Sampling(1.0), Sampling(0.6, 20, 0.95), Sampling(1.5, 0, 0.7), Sampling(1.0, 5), Sampling(1.0, min_p=0.1)],
)
def test_tokens_follow_the_distribution_that_transformers_samples(sampling, varied):
    logits, draws = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)), 40_000
    scores = transformers.TemperatureLogitsWarper(sampling.temperature)(None, logits)
    scores = transformers.TopKLogitsWarper(sampling.top_k or 40)(None, scores)
    scores = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)
    chances = transformers.MinPLogitsWarper(sampling.min_p)(None, scores)[0].double().softmax(-1)
    counters = {"seeds": torch.tensor(7), "positions": torch.tensor(7), varied: torch.arange(draws)}
    counts = choose_tokens(logits.expand(draws, -1), sampling=sampling, **counters).bincount(minlength=40)
    assert counts[chances == 0].sum() == 0
    assert chisquare(counts[chances > 0], chances[chances > 0] * draws).pvalue > 1e-3


def released_choice(logits, seeds, positions, sampling):
    """The rule that users' seeds and caches depend on, written the slow way: every row is sorted."""
    scores, tokens = logits.topk(sampling.top_k) if sampling.top_k else logits.sort(descending=True, stable=True)
    scores = scores.float() / sampling.temperature
    chances = scores.softmax(dim=-1)
    is_cut = (chances.cumsum(dim=-1) - chances >= sampling.top_p) & (sampling.top_p < 1)
    is_cut |= (scores - scores[:, :1]).exp() < sampling.min_p
    bits = scramble(scramble(seeds + positions * GOLDEN_RATIO)[:, None] + tokens * GOLDEN_RATIO).numpy()
    uniform = torch.from_numpy(((bits.view("uint64") >> 12) + 0.5) * 2.0**-52)
    places = (scores - (-uniform.log()).log()).masked_fill(is_cut, -torch.inf).argmax(dim=-1)
    return tokens[torch.arange(len(tokens)), places]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.6, 0, 0.95),
        Sampling(1.0, 0, 0.5, 0.05),
        Sampling(1.0, 0, 1e-9),
        Sampling(1.3, 0, 0.9995),
        Sampling(0.8),
        Sampling(0.6, 20, 0.95),
    ],
)
def test_tokens_are_those_of_sorting_every_row(sampling, dtype):
    """Rows go from flat to peaked. Half are whole numbers, so that top-p's edge falls among equals."""
    logits = torch.randn(300, 2500, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 9, 300)[:, None]
    logits[::2] = logits[::2].round()
    arguments = logits.to(dtype), torch.arange(300) * 10**15, torch.arange(300), sampling
    assert choose_tokens(*arguments).tolist() == released_choice(*arguments).tolist()


def test_top_p_sorts_few_rows_of_a_confident_model(monkeypatch):
    sorted_rows, sort = [], torch.Tensor.sort
    monkeypatch.setattr(torch.Tensor, "sort", lambda rows, **how: sorted_rows.append(len(rows)) or sort(rows, **how))
    logits = 5 * torch.randn(200, 5000, generator=torch.Generator().manual_seed(0))
    choose_tokens(logits, torch.arange(200), torch.tensor(3), Sampling(0.6, 0, 0.95))
    assert sum(sorted_rows) <= 4


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0), Sampling(1.0, 5), Sampling(1.0, 0, 0.9)])
def test_rows_that_are_not_numbers_are_marked(sampling):
    logits = torch.zeros(4, 2000)
    logits[0, 7], logits[1, 7], logits[2], logits[3, :7] = torch.nan, torch.inf, -torch.inf, -torch.inf
    chosen = choose_tokens(logits, torch.arange(4), torch.tensor(0), sampling)
    assert (chosen == BROKEN).tolist() == [True, True, True, False]


@pytest.mark.parametrize("engine", ["paged", "generate"])
def test_samples_depend_on_seed_and_sample_number_alone(checkpoint, engine):
    def sample(prompts, seed=1, repeats=2, **arguments):
        torch.manual_seed(seed)
        model = tiny.load(checkpoint("qwen3"), tiny.random_rotation(), engine=engine, **arguments)
        written = tiny.tokens(model, tiny.instances(prompts, repeats=repeats, temperature=1.0, top_k=20))
        return {prompt: written[repeats * index : repeats * (index + 1)] for index, prompt in enumerate(prompts)}

    expected = sample(PROMPTS, batch_size=8)
    assert sample(PROMPTS, max_batch_size=1) == expected
    assert sample(PROMPTS[::-1], batch_size=5) == expected
    assert sample(PROMPTS[:2]).items() <= expected.items()
    assert sample(PROMPTS[:1], repeats=3)[PROMPTS[0]][:2] == expected[PROMPTS[0]]
    reseeded = sample(PROMPTS, seed=2, batch_size=8)
    for prompt, (first, second) in expected.items():
        assert first != second
        assert first not in reseeded[prompt]
