import json
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import null_space, orthogonal_procrustes
from scipy.spatial.distance import cosine as cosine_distance
from scipy.stats import ortho_group

from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.method import geometry
from r2t_lmeval.method.leave_out import Question
from r2t_lmeval.method.primer import Method, Priming
from r2t_lmeval.method.rotation import SIZE_LIMIT, Provenance, Source
from r2t_lmeval.method.spec import MethodSpec


def cones(rows, width, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((2, rows, width)) + 10 * rng.standard_normal((2, 1, width))


def labelled(benchmarks, width=16, **options):
    origins = [Question.of(name, f"problem {index}").origin for index, name in enumerate(benchmarks)]
    sources = [Source(name, name, 30, benchmarks.count(name)) for name in dict.fromkeys(benchmarks)]
    provenance = Provenance("m", {}, "m", "reasoning", "<think>\n", "\n</think>", "", sources, origins)
    return Rotation.fit(*cones(len(origins), width), provenance=provenance, **options)


def centred(rows):
    return rows - rows.mean(axis=0)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.integers(2, 40), st.integers(1, 24), st.integers(0, 999), st.sampled_from(["nearest", "svd"]), st.booleans())
def test_solvers_reach_scipys_objective_with_an_orthogonal_map(rows, width, seed, solver, repeat_a_row):
    inputs, thinking = cones(rows, width, seed)
    if repeat_a_row:
        inputs[-1], thinking[-1] = inputs[0], thinking[0]
    rotation = Rotation.fit(inputs, thinking, solver=solver)
    matrix, (reference, _) = rotation.matrix(), orthogonal_procrustes(centred(inputs), centred(thinking))
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(width), atol=1e-9)
    best = np.linalg.norm(centred(thinking) - centred(inputs) @ reference)
    assert np.linalg.norm(thinking - rotation.apply(inputs)) == pytest.approx(best, abs=1e-8)
    query = inputs[0] * 2
    np.testing.assert_allclose(rotation.apply(query), matrix @ (query - inputs.mean(0)) + thinking.mean(0), atol=1e-9)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 40), st.integers(2, 60), st.integers(0, 999))
def test_nearest_does_not_depend_on_row_order(rows, width, seed):
    inputs, thinking = cones(rows, width, seed)
    order = np.random.default_rng(seed).permutation(rows)
    shuffled = Rotation.fit(inputs[order], thinking[order])
    np.testing.assert_allclose(shuffled.matrix(), Rotation.fit(inputs, thinking).matrix(), atol=1e-8)


def test_no_other_minimiser_is_nearer_the_identity():
    inputs, thinking = cones(5, 12)
    nearest, free = Rotation.fit(inputs, thinking).matrix(), null_space(centred(inputs), rcond=1e-10)
    for turn in ortho_group.rvs(free.shape[1], size=200, random_state=0):
        other = nearest @ (np.eye(12) + free @ (turn - np.eye(len(turn))) @ free.T)
        assert np.trace(other) < np.trace(nearest)


def test_the_papers_largest_fit_needs_no_square_matrix():
    inputs, thinking = cones(120, 5376)
    tracemalloc.start()
    Rotation.fit(inputs, thinking).apply(inputs[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6


def test_dataset_means_are_appendix_a2s_rows():
    rotation = labelled(["a"] * 3 + ["b"] * 5 + ["c"] * 2, pairs="dataset_means")
    means = [[rows[:3].mean(0), rows[3:8].mean(0), rows[8:].mean(0)] for rows in (rotation.inputs, rotation.thinking)]
    np.testing.assert_allclose(rotation.apply(np.ones(16)), Rotation.fit(*means).apply(np.ones(16)), atol=1e-9)


def test_a_request_is_primed_without_its_benchmark_and_without_its_problem():
    rotation = labelled(["a"] * 4 + ["b"] * 4 + ["c"] * 4)
    primer = Priming(Method(MethodSpec(), rotation)).primer_for(Question.of("a", " problem\n5 "), np.ones(16), seed=0)
    kept = [4, 6, 7, 8, 9, 10, 11]
    expected = Rotation.fit(rotation.inputs[kept], rotation.thinking[kept]).apply(np.ones(16))
    np.testing.assert_array_equal(primer.vectors[0], expected.astype(np.float32))
    with pytest.raises(R2TError, match="Too few rows"):
        Priming(Method(MethodSpec(), labelled(["a"] * 4))).primer_for(Question.of("a", "new"), np.ones(16), seed=0)


def vector(rotation, query, seed=1, **arguments):
    return Priming(Method(MethodSpec(**arguments), rotation)).primer_for(Question.of("a", "q"), query, seed).vectors[0]


def test_controls():
    rotation, query = labelled(["a"] * 4 + ["b"] * 4), np.arange(16.0)
    np.testing.assert_allclose(vector(rotation, query, primer="mean"), rotation.thinking[4:].mean(axis=0), rtol=1e-6)
    np.testing.assert_array_equal(vector(rotation, query, primer="input"), query)
    noise = vector(rotation, query, primer="random")
    assert np.linalg.norm(noise) == pytest.approx(np.linalg.norm(vector(rotation, query)))
    np.testing.assert_array_equal(noise, vector(rotation, query, primer="random"))
    assert not np.allclose(noise, vector(rotation, query, seed=2, primer="random"))


def test_geometry_equals_its_definitions():
    rotation = labelled(["a"] * 6 + ["b"] * 9)
    inputs, thinking = rotation.inputs[:6], rotation.thinking[:6]
    measured = geometry.describe(rotation)[0]
    predicted = Rotation.fit(rotation.inputs[6:], rotation.thinking[6:]).apply(inputs)
    assert measured.input_conicity == pytest.approx(1 - np.mean([cosine_distance(v, inputs.mean(0)) for v in inputs]))
    assert measured.isa == pytest.approx(1 - cosine_distance(inputs.mean(0), thinking.mean(0)))
    assert measured.rotated.cosine == pytest.approx(
        1 - np.mean(list(map(cosine_distance, predicted, thinking, strict=True)))
    )
    assert measured.rotated.mse == pytest.approx(np.mean((predicted - thinking) ** 2))
    assert measured.mean_only.mse == pytest.approx(np.mean((rotation.thinking[6:].mean(0) - thinking) ** 2))


def test_a_saved_rotation_opens_unchanged(tmp_path):
    for index, rotation in enumerate([labelled(["a", "a", "b"], solver="svd"), Rotation.fit(*torch.randn(2, 5, 7))]):
        rotation.save(tmp_path / "new" / f"{index}.st")
        loaded = Rotation.load(str(tmp_path / "new" / f"{index}.st"))
        np.testing.assert_array_equal(loaded.matrix(), rotation.matrix())
        assert (loaded.provenance, loaded.digest) == (rotation.provenance, rotation.digest)


def test_a_file_of_format_1_opens():
    rotation = Rotation.load(tiny.DEMO_ROTATIONS["base"])
    assert (rotation.provenance.mode, rotation.width, len(rotation.benchmarks)) == ("base", 128, 3)


def test_a_different_file_is_not_overwritten_unasked(tmp_path):
    path, first, second = tmp_path / "r.st", tiny.random_rotation(seed=1), tiny.random_rotation(seed=2)
    first.save(path)
    first.save(path)
    with pytest.raises(R2TError, match="overwrite"):
        second.save(path)
    assert Rotation.load(path).digest == first.digest
    second.save(path, overwrite=True)
    assert Rotation.load(path).digest == second.digest
    assert list(tmp_path.iterdir()) == [path]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_a_damaged_file_is_refused_or_is_unharmed(tmp_path_factory, data):
    rotation, path = labelled(["a", "a", "b"], width=4), tmp_path_factory.mktemp("damaged") / "r.st"
    rotation.save(path)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content[:place] if data.draw(st.booleans()) else content)
    try:
        assert Rotation.load(path).digest == rotation.digest
    except R2TError as error:
        assert str(path) in str(error) or "Unknown" in str(error)


def test_bad_files_name_their_fault(tmp_path):
    rows = np.ones((3, 4))
    metadata = {"format_version": "1", "provenance": json.dumps(None)}
    safetensors.numpy.save_file({"input": rows * np.nan, "thinking": rows}, tmp_path / "nan", metadata)
    safetensors.numpy.save_file({"input": rows}, tmp_path / "newer", {"format_version": "3"})
    safetensors.numpy.save_file({"weight": rows}, tmp_path / "model")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(SIZE_LIMIT + 1)
    faults = {"nan": "not finite", "newer": "Upgrade", "model": "not a rotation", "huge": "limit", "absent": "No such"}
    for name, fault in faults.items():
        with pytest.raises(R2TError, match=fault):
            Rotation.load(tmp_path / name)


@pytest.mark.parametrize(
    ("inputs", "thinking", "fault"),
    [
        (np.ones((3, 4)), np.ones((3, 5)), "one shape"),
        (np.ones((1, 4)), np.ones((1, 4)), "at least 2"),
        (np.full((3, 4), np.inf), np.ones((3, 4)), "not finite"),
    ],
)
def test_bad_arrays_name_their_fault(inputs, thinking, fault):
    with pytest.raises(R2TError, match=fault):
        Rotation.fit(inputs, thinking)


@pytest.mark.parametrize(("rows", "width"), [(4, 30), (12, 15), (9, 9)])
def test_nearest_is_the_limit_of_procrustes_pulled_towards_the_identity(rows, width):
    inputs, thinking = cones(rows, width)
    pull = 1e-3 * np.eye(width)
    limit, _ = orthogonal_procrustes(np.vstack([centred(inputs), pull]), np.vstack([centred(thinking), pull]))
    np.testing.assert_allclose(Rotation.fit(inputs, thinking).matrix(), limit.T, atol=1e-3)


def test_a_second_variant_of_a_benchmark_does_not_undo_what_the_first_left_out():
    rotation = labelled(["copy"] * 4 + ["b"] * 4)
    priming = Priming(Method(MethodSpec(primer="mean"), rotation))
    priming.prepare([Question.of("whole", f"problem {index}") for index in range(4)])
    priming.prepare([Question.of("whole", "something else")])
    primer = priming.primer_for(Question.of("whole", "another of its problems"), np.ones(16), seed=0)
    np.testing.assert_allclose(primer.vectors[0], rotation.thinking[4:].mean(axis=0), rtol=1e-6)
