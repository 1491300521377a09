"""What holds whether or not vLLM is installed. tests/engines/vllm_backend has the rest."""

import tomllib
from importlib import metadata
from unittest import mock

import pytest
import tiny

from r2t_lmeval import R2TError
from r2t_lmeval.harness.vllm_arguments import VLLM_VERSION, check_vllm_arguments

# An import of vLLM fails loudly, and its metadata is not found.
WITHOUT_VLLM = """
import sys
from importlib import metadata

class Refuse:
    def find_spec(name, *_):
        assert name != "vllm", "vLLM was imported"

def version(name, version=metadata.version):
    return version("no such package" if name == "vllm" else name)

sys.meta_path.insert(0, Refuse)
metadata.version = version
import tiny
from lm_eval.api.registry import get_model

model = get_model("hf-r2t")(tiny.DEMO_MODEL, rotation=tiny.DEMO_ROTATIONS["base"], device="cpu")
print(len(tiny.tokens(model, tiny.instances(["Compute 2+3"], max_gen_toks=2))[0]))
print([name for name in sys.modules if "vllm" in name and name.startswith(("vllm", "r2t_lmeval"))])
get_model("vllm-r2t")
"""


@pytest.mark.slow
def test_hf_r2t_imports_nothing_of_vllm_and_vllm_r2t_says_how_to_get_it():
    done = tiny.run("python", "-c", WITHOUT_VLLM, check=False, cwd=tiny.ROOT / "tests" / "support")
    assert done.stdout.split() == ["2", "[]"], done.stderr
    assert "needs vLLM, which is not installed. Install it with `pip install '.[vllm]'`" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("found", "cause"), [(metadata.PackageNotFoundError, "not installed"), (["0.2.5"], "needs version .*, not 0.2.5")]
)
def test_the_check_of_arguments_names_the_extra(found, cause):
    with mock.patch.object(metadata, "version", side_effect=found), pytest.raises(R2TError, match=cause) as error:
        check_vllm_arguments(tiny.DEMO_MODEL, {"rotation": None})
    assert "pip install '.[vllm]'" in str(error.value)


def test_the_extra_pins_the_version_that_is_tested():
    project = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm=={VLLM_VERSION}"]
    assert f"vllm=={VLLM_VERSION}" in (tiny.ROOT / "tests/engines/vllm_backend/requirements.txt").read_text().split()
