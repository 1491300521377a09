"""Taking the code from an answer: the official result, whatever surrounds the code."""

import ast
import itertools
import json
import random
import shutil
import tempfile
import warnings

import executor_support
import pytest
from executor_support import TASK, answer, read_rows, solution

from r2t_lmeval.scoring.executor import extraction, score
from r2t_lmeval.scoring.executor.extraction import longest_code
from r2t_lmeval.scoring.executor.sandbox import launch

environment = executor_support.environment
worker = executor_support.worker

SIMPLE = ["x = 1", "pass", "import os", "return helper(x)", "y = [\n1,\n]", '"""a\n\nb"""', "# note", "", "case = 1"]
COMPOUND = [
    ["def task_func():"],
    ["@cache", "def helper(x):"],
    ["@a", "@b", "class A:"],
    ["async def f():"],
    ["with a as b:"],
    ["if x:", "elif y:", "else:"],
    ["async for a in b:", "else:"],
    ["while x:", "else:"],
    ["try:", "except E:", "except:", "else:", "finally:"],
    ["try:", "finally:"],
    ["match x:\n case 1:\n  pass\n case _: pass"],
]
NOISE = [
    "```",
    "```python",
    "Here is the code:",
    "It's simple (I think",
    "really).",
    "### Heading",
    "- item",
    "Done",
    "if x: y",
    "else: z",
    "try: x",
    "finally: z",
    "match x:",
    "case 1:",
    "case[x]: y",
    "\\",
    "x = \\",
    "async \\",
    "# note \\",
    "(",
    ")",
    "):",
    "'''",
    "s = '''a",
    "'a\\",
    "b'",
    "r'\\''",
    "x = '#('",
    "\x0c",
    "\xa0",
    "\ufeffx",
    "é = 1",
    "if·x = 1",
    "task_func()",
    "def task_func(): return 1",
    "",
]
INDENTS = ["", "", "", " ", "    ", "        ", "\t", " \t", " \f"]

OFFICIAL = """
import json, sys, extraction
from bigcodebench import sanitize as official
answers = json.loads(sys.stdin.readline())
slow = [(official.code_extract(answer), official.sanitize(answer, "task_func")) for answer in answers]
print(json.dumps([[extraction.longest_code(answer), *results] for answer, results in zip(answers, slow)]))
"""


def random_block(rng, indent):
    lines = []
    for _ in range(rng.randint(1, 2)):
        if len(indent) > 4 or rng.random() < 0.5:
            lines.append(indent + rng.choice(SIMPLE))
            continue
        for header in rng.choice(COMPOUND):
            lines += [indent + line for line in header.split("\n")]
            if header.endswith(":"):
                lines += random_block(rng, indent + rng.choice(["    ", "    ", "\t"]))
    return lines


def random_answers(count):
    """Programs with lines lost, moved sideways, or mixed with prose and odd syntax."""
    rng = random.Random(0)
    for _ in range(count):
        lines = random_block(rng, "")[: rng.randint(1, 14)]
        for _ in range(rng.randint(0, 5)):
            at = rng.randint(0, len(lines))
            noise = [rng.choice(INDENTS) + rng.choice(NOISE)]
            moved = [rng.choice(INDENTS) + line.lstrip() for line in lines[at : at + 1]]
            lines[at : at + 1] = rng.choice([[], moved, noise, noise + lines[at : at + 1]])
        newlines = rng.choice([["\n"], ["\n"], ["\r\n"], ["\n", "\r", "\r\n"]])
        yield "".join(line + rng.choice(newlines) for line in lines) + rng.choice(["", "Done", "x = 1"])


def parses(lines):
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse("\n".join(lines))
    except SyntaxError:
        return False
    return True


def brute_force(text):
    lines = text.split("\n")
    runs = [lines[first : last + 1] for first, last in itertools.combinations(range(len(lines)), 2)]
    valid = [run for run in runs if "".join(run).strip() and parses(run)]
    return "\n".join(max(valid, key=lambda run: sum(bool(line.strip()) for line in run), default=lines[:1]))


def prose(characters):
    steps = (f"Step {number}: it's (perhaps) time to think again.\n" for number in range(characters // 48))
    return "".join(steps)


def long_answers(characters):
    """Right code, with about this many characters around it or in it."""

    def repeated(text):
        return text * (characters // len(text))

    return {
        "prose before": prose(characters) + answer(),
        "prose after": answer() + "\n" + prose(characters),
        "repeated answer": repeated(answer() + "\n"),
        "one line of prose": repeated("and so on, ") + "\n" + answer(),
        "deep expression": repeated("a-") + "a\n" + answer(),
        "open brackets": repeated("(so\n") + answer(),
        "continued lines": repeated("x + \\\n") + answer(),
        "cut off in a try": f"{solution()}\ntry:\n" + repeated("    x = 1\n"),
        "cut off in a list": f"{solution()}\nx = [\n" + repeated("    1,\n"),
        "repeated decorator": f"{solution()}\n" + repeated("@cache\n"),
        "repeated comment": answer(repeated("# Wait, no.\n") + "pass"),
    }


def test_longest_code_is_what_trying_every_run_finds():
    for text in random_answers(400):
        if "\\\r\n" not in text:  # The executor's Python lets code end in this, and ours does not.
            assert longest_code(text) == brute_force(text)


def test_blocks_nest_only_as_deep_as_python_allows():
    lines = [line for depth in range(102) for line in (" " * depth + "x", " " * depth + "if x:")]
    kept = longest_code("\n".join(lines)).split("\n")
    assert parses(kept)
    assert not parses(lines[: len(kept) + 2])


@pytest.mark.parametrize("name", long_answers(0))
def test_parser_reads_each_character_a_few_times_and_the_code_is_found(name, monkeypatch):
    read = []
    parse = extraction._parses
    monkeypatch.setattr(extraction, "_parses", lambda code: read.append(len(code)) or parse(code))
    monkeypatch.setattr(extraction, "MAX_OVERLAP_CHARACTERS", 0)
    text = long_answers(10_000)[name]
    code = longest_code(text)
    assert code.startswith("def task_func():")
    assert code.endswith("return 42")
    assert sum(read) < 3 * len(text)


def test_only_true_comments_are_dropped_from_a_long_row():
    row = "# again\n" * (extraction.MAX_COMMENTS_IN_A_ROW + 5)
    kept = "# again\n" * extraction.MAX_COMMENTS_IN_A_ROW
    assert longest_code(f"x = '''\n{row}'''\n{row}y = 1") == f"x = '''\n{row}'''\n{kept}y = 1"


@pytest.mark.slow
def test_results_equal_those_of_the_official_package(environment, worker, tmp_path):
    answers = list(random_answers(4000))
    shutil.copy(extraction.__file__, tmp_path)
    (tmp_path / "compare.py").write_text(OFFICIAL)
    with tempfile.TemporaryFile() as log, launch(environment.folder, tmp_path / "compare.py", log) as process:
        process.stdin.write(json.dumps(answers).encode() + b"\n")
        process.stdin.flush()
        ours, extracted, sanitised = zip(*json.loads(process.stdout.readline()), strict=True)
    assert ours == extracted
    assert tuple(worker.sanitize(text, "task_func") for text in answers[:300]) == sanitised[:300]


@pytest.mark.slow
def test_real_completions_give_their_published_code_even_amid_long_prose(worker, shared):
    published = read_rows(shared / "bigcodebench/qwen2.5-coder-7b-instruct_instruct.jsonl.gz")
    for sample in random.Random(0).sample(list(published.values()), 50):
        assert worker.sanitize(sample["raw_solution"], "task_func") == sample["solution"]
        surrounded = f"{prose(30_000)}{sample['raw_solution']}\n{prose(30_000)}"
        assert worker.sanitize(surrounded, "task_func") == sample["solution"]


@pytest.mark.slow
def test_right_code_passes_in_an_answer_of_a_million_characters(environment):
    answers = long_answers(1_000_000)
    answers["wrong code"] = prose(1_000_000) + answer(result="41")
    answers["no code"] = "\\frac{1}{" * 111_111
    verdicts = score([(TASK, text) for text in answers.values()], workers=1)
    failed = [name for name, verdict in zip(answers, verdicts, strict=True) if not verdict.passed]
    assert failed == ["wrong code", "no code"]
