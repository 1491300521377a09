"""What users stored with each released commit opens whole.

Each archive in `fixtures/` was made by the commit that it is named for, with the demo model: two rotations, the cache
of a fit and of the runs in `runs.json`, and the study of `recipe.yaml`. Only the absolute paths in its text files were
changed afterwards.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import tiny
import torch
import transformers

from r2t_lmeval import Rotation
from r2t_lmeval.cli import main

pytestmark = pytest.mark.usefixtures("quick_harness")


@pytest.fixture(params=["c783b7d", "93431fd"])
def stored(request, tmp_path, monkeypatch):
    """Works in a copy of the stored files, beside the model and the problems under the names that they had."""
    with tarfile.open(tiny.FIXTURES / f"{request.param}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name in ("model", "problems"):
        shutil.copytree(tiny.DEMO / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def generated():
    with tiny.generated() as requests:
        yield requests


def test_rotation_files_open_and_keep_their_digests(stored):
    from safetensors import safe_open

    for name in ("base.safetensors", "bare.safetensors"):
        with safe_open(name, "numpy") as file:
            assert Rotation.load(name).digest == file.metadata()["digest"]
    assert [source.label for source in Rotation.load("base.safetensors").provenance.sources] == ["sums", "digits"]


def test_every_cached_answer_is_reused(stored, generated):
    transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16).save_pretrained("bfloat16")
    transformers.AutoTokenizer.from_pretrained("model").save_pretrained("bfloat16")
    for run in json.loads(Path("runs.json").read_text()):
        results = tiny.evaluate(
            "hf-r2t",
            [run["task"]],
            model_args=run["model_args"],
            gen_kwargs=run.get("gen_kwargs"),
            metadata={"problems": "problems/sums.jsonl", "repeats": run.get("repeats", 1)},
            include_path="tasks",
            limit=3,
            use_cache="cache",
            device="cpu",
        )
        answers = [sample["resps"] for sample in results["samples"][run["task"]]]
        assert json.loads(json.dumps(answers)) == run["answers"], run["model_args"]
        record = results["config"]["r2t"]
        if "primer=soft" not in run["model_args"]:  # Its vector, and so its key, rounds differently on each CPU.
            assert record["cached"] == record["primed"] + record["unprimed"] > 0, run["model_args"]
            assert not generated
        generated.clear()


def test_cached_answers_serve_other_budgets(stored):
    def run(budget, arguments, cache=None, problems="sums"):
        results = tiny.evaluate(
            "hf-r2t",
            model_args=f"pretrained=model,{arguments}",
            gen_kwargs=f"max_gen_toks={budget}",
            metadata={"problems": f"problems/{problems}.jsonl"},
            limit=3,
            use_cache=cache,
            device="cpu",
        )
        samples = results["samples"]["r2t_custom"]
        return [each["generations"] for each in samples], results["config"]["r2t"]["generated_tokens"]

    for budget, arguments in [(5, "rotation=base.safetensors"), (777, "rotation=none")]:
        assert run(budget, arguments, "cache") == (run(budget, arguments)[0], 0)
    if Rotation.load("base.safetensors").provenance.sources[0].wordings:  # The later archive has cut-off samples too.
        fresh, tokens = run(100, "rotation=none", problems="balances")
        assert run(100, "rotation=none", "cache", "balances") == (fresh, tokens - 3 * 21)


def test_the_study_is_reported_as_it_is(stored):
    assert main(["report", "study", "--output", "report"]) == 0
    assert "Base+random" in Path("report/table.csv").read_text()


def test_the_fit_is_repeated_from_its_cache_and_knows_its_own_file(stored, generated):
    before = Rotation.load("base.safetensors")
    command = "fit --model model --mode base --problems problems/sums.jsonl problems/digits.jsonl --limit 4"
    assert main(f"{command} --gen_kwargs max_gen_toks=100 --use_cache cache --output base.safetensors".split()) == 0
    assert Rotation.load("base.safetensors").legacy_digest == before.legacy_digest
    assert not generated


def test_the_study_continues_without_generating(stored, generated):
    def outcomes():
        cells = sorted(Path("study/cells").glob("*/*"))
        return {cell: [(sample["resps"], sample["acc"]) for sample in tiny.read_output(cell)[1]] for cell in cells}

    before = outcomes()
    assert main(["study", "recipe.yaml", "--model", "model", "--output", "study", "--device", "cpu"]) == 0
    assert len(before) in (12, 16)
    assert outcomes() == before
    Path("model").rename("moved")
    assert main(["study", "recipe.yaml", "--model", "moved", "--output", "study", "--device", "cpu"]) == 0
    assert outcomes() == before
    assert not generated
