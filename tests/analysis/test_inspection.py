import json

import numpy as np
import pytest

from r2t_lmeval.analysis.tables import summarise, summarise_as_json
from r2t_lmeval.method.rotation import Origin, Provenance, Rotation, Source


def test_json_and_text_give_the_norms():
    inputs = np.random.default_rng(0).normal(1, 1, (12, 6))
    thinking = inputs[:, ::-1] + 3  # An exact rotation and shift, so each rotated vector is its own e_th.
    origins = [Origin("ab"[row % 2], str(row)) for row in range(12)]
    sources = [Source(name.upper(), name, 9, 6) for name in "ab"]
    provenance = Provenance("m", {}, "r", "base", "<think>", "</think>", "", sources, origins)
    rotation = Rotation.fit(inputs, thinking, provenance=provenance)
    content = json.loads(summarise_as_json(rotation))

    def norm(rows):
        return np.sqrt((rows**2).sum(axis=-1)).mean()

    mean = thinking.mean(axis=0)
    expected = {"input": inputs, "thinking": thinking, "thinking_mean": mean, "rotated": thinking}
    expected["problem_part"] = thinking - mean
    assert content["norms"] == pytest.approx({name: norm(rows) for name, rows in expected.items()})
    assert (content["model"], content["rows"], [each["label"] for each in content["benchmarks"]]) == (
        "m",
        12,
        ["A", "B"],
    )
    assert f"e_in {norm(inputs):.4g}, e_th {norm(thinking):.4g}" in summarise(rotation)
    assert "model" not in json.loads(summarise_as_json(Rotation.fit(inputs, thinking)))
