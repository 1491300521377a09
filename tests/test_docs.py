"""The README, the guide and the example, as written. `.ci/check-wheel` runs these on an installed wheel."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from r2t_lmeval import Rotation

PAGES = [tiny.ROOT / name for name in ("README.md", "CHANGELOG.md", "benchmarks/README.md")]
PAGES += (tiny.ROOT / "docs").glob("*.md")


def run_script(script, folder):
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(folder)}
    environment = os.environ | environment | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_the_readmes_commands_for_the_demo_model_run_as_written(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    script = "\n".join(block for block in blocks if "r2t demo" in block or "demo/model" in block)
    shutil.copytree(tiny.DEMO, tmp_path / "r2t_lmeval" / "demo")
    printed = run_script(re.sub(r"pip install.*", "", script), tmp_path)
    rows = dict(re.findall(r"^((?:Base|Reasoning)\S*) +([\d.]+) ", printed, re.MULTILINE))
    assert {"Base+R2T", "Reasoning+R2T", "Reasoning+nothinking", "Reasoning+wait"} <= set(rows)
    assert "no evidence about large models" in printed
    assert re.search(r"r2t_custom.*(no clear difference|better|worse)", printed)
    # Thinking clearly beats answering directly.
    assert float(rows["Reasoning"]) > float(rows["Base"]) + 50


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    printed = run_script(f"python {shlex.quote(str(tiny.ROOT / 'examples' / 'fit_and_generate.py'))}", tmp_path)
    assert printed.count("\\boxed{20}") == 3
    assert len(Rotation.load(tmp_path / "example.safetensors").inputs) == 30


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


@pytest.mark.slow
def test_the_guides_commands_run_as_written(tmp_path):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (tiny.ROOT / "docs" / "guide.md").read_text(), re.DOTALL))
    printed = run_script(script, tmp_path)
    assert re.search(r"rotated +fluent", printed)
    assert (tmp_path / "study" / "report.html").is_file()
