import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks import simulated_studies
from benchmarks.simulated_scores import DIFFICULTIES, EFFECTS, simulate
from r2t_lmeval.analysis.statistics import (
    PairedScores,
    detectable_effects,
    estimate_score,
    holm,
    holm_by_direction,
    pool_effects,
    sign_flip_p,
)

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
eighths = st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), min_size=1, max_size=40)


def estimate_effect(baseline, treated, **options):
    return pool_effects([PairedScores("t", range(len(baseline)), baseline, treated)], **options)


def single_samples(won, lost, tied):
    return np.array([0.0] * won + [1.0] * (lost + tied)), np.array([1.0] * won + [0.0] * lost + [1.0] * tied)


def enumerated_p(differences):
    sums = np.array(list(itertools.product([-1, 1], repeat=len(differences)))) @ differences
    return np.mean(np.abs(sums) >= abs(differences.sum()) - 1e-9)


@pytest.mark.parametrize(("won", "lost"), [(1, 0), (4, 0), (6, 0), (3, 3), (2, 9), (130, 95), (200, 3), (5200, 4900)])
def test_p_is_the_exact_sign_test_for_single_samples(won, lost):
    effect = estimate_effect(*single_samples(won, lost, 20))
    assert effect.p == pytest.approx(stats.binomtest(won, won + lost).pvalue, rel=1e-8, abs=0)
    assert (effect.rose, effect.fell, effect.n) == (won, lost, won + lost + 20)


@seeded
@given(st.integers(1, 64), st.data())
def test_p_equals_enumerating_every_sign_for_means_of_samples(samples, data):
    differences = np.array(data.draw(st.lists(st.integers(-samples, samples), min_size=1, max_size=10))) / samples
    assert sign_flip_p(differences) == pytest.approx(enumerated_p(differences))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_p_for_continuous_scores_matches_scipy(scale):
    differences = np.random.default_rng(1).normal(0.4, 1, 12) * scale
    reference = stats.permutation_test((differences,), np.mean, permutation_type="samples", n_resamples=np.inf)
    assert sign_flip_p(differences) == pytest.approx(reference.pvalue, abs=2e-3)


def test_many_continuous_scores_agree_with_the_paired_t_test():
    rng = np.random.default_rng(2)
    baseline = rng.normal(50, 10, 2000)
    treated = baseline + rng.normal(0.1, 3, 2000)
    effect, reference = estimate_effect(baseline, treated), stats.ttest_rel(treated, baseline)
    assert (effect.delta.low, effect.delta.high) == pytest.approx(reference.confidence_interval(), abs=5e-4)
    assert effect.p == pytest.approx(reference.pvalue, rel=0.05)


@pytest.mark.parametrize("difficulty", DIFFICULTIES)
@pytest.mark.parametrize("samples", [1, 8])
def test_intervals_cover_the_truth_and_no_effect_is_seldom_called_better(difficulty, samples):
    for effect in EFFECTS:
        trials = simulate(difficulty, effect, samples, 2000)
        assert trials.coverage >= 0.92, effect
        assert effect != "none" or trials.better <= 0.025
        if difficulty != "70% certain" and samples == 8:
            student = 2 * stats.t.ppf(0.975, 29) * stats.sem(trials.differences, axis=1)
            assert (trials.high - trials.low).mean() <= 1.15 * student.mean(), effect


def test_the_simulation_computes_what_compare_does():
    trials = simulate("70% certain", "15% solved", 8, 100)
    for differences, *simulated in zip(trials.differences, trials.p, trials.low, trials.high, strict=True):
        effect = estimate_effect(np.maximum(-differences, 0), np.maximum(differences, 0))
        assert [effect.p, effect.delta.low, effect.delta.high] == pytest.approx(simulated)


@pytest.mark.parametrize(("samples", "problems"), [(1, 30), (8, 30), (1, 200)])
def test_the_detectable_effect_is_found_about_four_times_in_five(samples, problems):
    rng = np.random.default_rng(3)

    def run(gain):
        chances = rng.uniform(0, 0.5, problems)
        return estimate_effect(*(rng.binomial(samples, chances + shift) / samples for shift in (0, gain)))

    detectable = np.median([run(0).detectable for _ in range(50)])
    assert 0.68 <= np.mean([run(detectable).p <= 0.05 for _ in range(300)]) <= 0.92


def test_no_differences_at_all_is_not_certainty():
    effect = estimate_effect(np.ones(30), np.ones(30))
    never_seen = stats.binomtest(0, 30).proportion_ci().high
    assert (effect.p, effect.delta.mean) == (1, 0)
    assert never_seen <= effect.delta.high == -effect.delta.low < 1.3 * never_seen
    assert estimate_score(np.zeros(30)).high == effect.delta.high


def test_one_problem_says_nothing():
    effect = estimate_effect(np.zeros(1), np.ones(1))
    assert (effect.delta.low, effect.delta.high, effect.p, effect.detectable) == (-1, 1, 1, None)


def test_rounding_noise_is_a_tie():
    effect = estimate_effect(np.full(30, 0.3), np.full(30, 0.1 + 0.2))
    assert (effect.rose, effect.p) == (0, 1)


def agrees(effect):
    return (effect.delta.low > 0 or effect.delta.high < 0) == (effect.p <= 0.05)


@pytest.mark.parametrize("size", [1, 1 / 2, 1 / 8])
def test_the_interval_excludes_zero_exactly_when_the_test_does(size):
    for won, lost in itertools.product(range(13), repeat=2):
        assert agrees(estimate_effect(*(size * side for side in single_samples(won, lost, 30 - won - lost))))


def paired(task, pairs):
    return PairedScores(task, [(task, index) for index in range(len(pairs))], *np.array(pairs).T / 8)


@seeded
@given(st.lists(st.tuples(st.sampled_from("ab"), eighths), min_size=1, max_size=4))
def test_a_pooled_effect_is_the_mean_of_its_rows_and_agrees_with_its_test(rows):
    effect = pool_effects([paired(*row) for row in rows])
    assert effect.delta.mean == pytest.approx(np.mean([np.diff(pairs).mean() / 8 for _, pairs in rows]), abs=1e-9)
    assert -1 <= effect.delta.low <= effect.delta.mean <= effect.delta.high <= 1
    assert agrees(effect)


def test_the_pooled_test_swaps_each_problem_in_all_models_at_once():
    rng = np.random.default_rng(4)
    rows = [paired(task, rng.integers(9, size=(size, 2))) for task, size in [("a", 4), ("a", 4), ("b", 7)]]
    means = []
    for signs in itertools.product([1, -1], repeat=11):
        by_task = {"a": np.array(signs[:4]), "b": np.array(signs[4:])}
        means.append(np.mean([np.mean(by_task[row.task] * (row.treated - row.baseline)) for row in rows]))
    assert pool_effects(rows).p == pytest.approx(np.mean(np.abs(means) >= abs(means[0]) - 1e-12))


@pytest.mark.parametrize("ties", [0, 29])
def test_models_that_answer_alike_add_no_evidence(ties):
    row = paired("a", [(8, 8)] * ties + np.random.default_rng(5).integers(9, size=(30 - ties, 2)).tolist())
    one, four = pool_effects([row]), pool_effects([row] * 4)
    assert (four.n, four.p, four.delta.low, four.delta.high) == pytest.approx(
        (30, one.p, one.delta.low, one.delta.high)
    )


def test_a_pooled_interval_is_welchs_for_independent_tasks():
    rng = np.random.default_rng(6)
    first, second = rng.uniform(0, 1, (2, 60)), rng.uniform(0.3, 0.6, (2, 200))
    effect = pool_effects([PairedScores("a", range(60), *first), PairedScores("b", range(60, 260), *second)])
    reference = stats.ttest_ind(first[1] - first[0], second[0] - second[1], equal_var=False).confidence_interval()
    assert (effect.delta.low, effect.delta.high) == pytest.approx(np.array(reference) / 2, abs=2e-3)


@pytest.mark.slow
def test_a_study_with_no_effect_is_seldom_called_better_and_pooling_finds_the_papers():
    null = simulated_studies.simulate(["qwen3-4b"], 2000, effect=False)
    assert stats.binomtest(int(null.pooled.any(axis=1).sum()), 2000, 0.025, alternative="greater").pvalue > 0.05
    real = simulated_studies.simulate(["qwen3-4b"], 200)
    assert real.pooled.mean() > 2 * real.rows.mean()


@pytest.mark.parametrize("sizes", [{"a": (30, 8)}, {"a": (30, 8), "b": (200, 1)}])
def test_a_plans_detectable_effect_is_found_about_four_times_in_five(sizes):
    rng, gain = np.random.default_rng(7), detectable_effects(sizes).pooled

    def row(task, problems, samples):
        chances = rng.beta(1 / 3, 1 / 3, problems)  # Two samples disagree one time in five.
        before, after = (
            rng.binomial(samples, each) / samples for each in (chances, chances + 2 * gain * (1 - chances))
        )
        return PairedScores(task, [(task, index) for index in range(problems)], before, after)

    found = [pool_effects([row(task, *size) for task, size in sizes.items()]).p <= 0.05 for _ in range(200)]
    assert 0.68 <= np.mean(found) <= 0.92


def test_a_plan_says_what_each_task_and_the_pool_could_detect():
    plan = detectable_effects({"tiny": (4, 1), "small": (30, 8), "large": (1000, 1)}, modes=2)
    assert plan.tasks["tiny"] is None
    assert plan.tasks["large"] < plan.tasks["small"]
    assert f"tiny nothing, small {100 * plan.tasks['small']:.1f}" in plan.to_text()


@seeded
@given(eighths)
def test_swapping_the_runs_mirrors_the_result(pairs):
    first, second = np.array(pairs).T / 8
    forward, backward = estimate_effect(first, second), estimate_effect(second, first)
    assert (forward.p, forward.delta.low) == pytest.approx((backward.p, -backward.delta.high))
    assert -1 <= forward.delta.low <= forward.delta.mean <= forward.delta.high <= 1
    assert forward.delta.low < forward.delta.high
    assert 0 < forward.p <= 1


@seeded
@given(st.lists(st.floats(0, 1), max_size=6))
def test_holm_equals_closed_testing_with_bonferroni(p_values):
    rows = range(len(p_values))
    subsets = [subset for size in rows for subset in itertools.combinations(rows, size + 1)]
    closed = [max(min(1, len(s) * min(p_values[i] for i in s)) for s in subsets if row in s) for row in rows]
    assert holm(p_values) == pytest.approx(closed)


def test_a_significant_loss_does_not_lower_the_bar_for_a_gain():
    assert holm_by_direction([0.01, 0.04], [True, True]) == pytest.approx([0.02, 0.04])
    assert holm_by_direction([0.01, 0.04], [False, True]) == pytest.approx([0.02, 0.08])
