import csv
import gzip
import json
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import datasets
import huggingface_hub
import PIL.Image
import pytest
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring import executor
from r2t_lmeval.scoring.benchmarks import CODE_COLUMNS, get_benchmark

GPQA_HEADER = ["Pre-Revision Question", "Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in "123")]
AIME_ROW = {"problem_idx": 1, "problem": "Find {x}.", "answer": 70}
TASK = dict.fromkeys(CODE_COLUMNS, "text")


@pytest.fixture
def real_data(shared, monkeypatch):
    monkeypatch.setenv("R2T_DATA", str(shared / "data"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("R2T_DATA", str(tmp_path))
    return tmp_path


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub: maps (data set, split or file) to its rows, its path, or the error it raises."""
    content = {}

    def fetch(*key):
        if isinstance(content[key], Exception):
            raise content[key]
        return content[key]

    monkeypatch.delenv("R2T_DATA", raising=False)
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: datasets.Dataset.from_list(fetch(name, split)))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, repo_type: str(fetch(name, file)))
    return content


def write_gpqa(folder, records, **dialect):
    path = folder / "gpqa_diamond.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [["old", f" Question {n}?\n", "[1,2] shift \n", "None", "twin", "twin", f"rec{n}"] for n in records]
        csv.writer(file, **dialect).writerows([[*GPQA_HEADER, "Record ID"], *rows])
    return path


def assert_uniform(problems, size):
    assert len(problems) == size
    assert len({tuple((key, type(value)) for key, value in problem.items()) for problem in problems}) == 1
    assert all(isinstance(problems[0][key], str) for key in ("id", "problem", "prompt", "answer"))


@pytest.mark.parametrize(("source", "first_answer"), [("aime25", "70"), ("aime26", "277")])
def test_aime(real_data, source, first_answer):
    benchmark = get_benchmark(source)
    problems = benchmark.load()
    assert_uniform(problems, 30)
    assert (benchmark.name, problems[0]["answer"], problems.has_published_size) == (source, first_answer, True)
    for problem in problems:
        assert problem["prompt"].endswith("\n\n" + problem["problem"])
        assert benchmark.grade(problem, f"\\boxed{{{problem['answer']}}}")


def test_mathvision(real_data):
    benchmark = get_benchmark("mathvision")
    problems = {problem["id"]: problem for problem in benchmark.load()}
    assert_uniform(list(problems.values()), 304)
    for problem in problems.values():
        assert problem["image"].mode == "RGB"
        assert "<image" not in problem["prompt"]
        assert benchmark.grade(problem, f"\\boxed{{{problem['answer']}}}")
    assert "(A)" not in problems["6"]["prompt"]
    assert problems["654"]["prompt"].endswith("(C) D\n(D) F\n(E) G")
    assert problems["2659"]["prompt"].endswith("(E) figure E")


def test_bigcodebench_variants_hold_the_same_problems(shared, folder):
    (folder / "bigcodebench.jsonl.gz").symlink_to(shared / "data/bigcodebench.jsonl.gz")
    (folder / "hard_task_ids.json").symlink_to(shared / "bigcodebench/hard_task_ids.json")
    variants = [get_benchmark(f"bigcodebench{suffix}") for suffix in ("", "_complete", "_hard")]
    instruct, complete, hard = (variant.load() for variant in variants)
    assert {(variant.name, variant.grade) for variant in variants} == {("bigcodebench", None)}
    assert_uniform(instruct, 1140)
    assert_uniform(hard, 148)
    assert [task["problem"] for task in complete] == [task["instruct_prompt"] for task in instruct]
    assert hard[0] == instruct[13]
    assert instruct[0]["prompt"] == executor.prompt(instruct[0], "instruct")
    assert complete[0]["prompt"] == executor.prompt(complete[0], "complete")


def test_gpqa_keeps_choices_whole_and_keys_the_right_one(folder):
    write_gpqa(folder, range(198))
    problems = get_benchmark("gpqa_diamond").load()
    assert_uniform(problems, 198)
    assert problems[0]["problem"] == "Question 0?"
    for problem in problems:
        choices = dict(re.findall(r"^([A-D])\) (.*)$", problem["prompt"], re.MULTILINE))
        assert choices.pop(problem["answer"]) == "[1,2] shift"
        assert sorted(choices.values()) == ["None", "twin", "twin"]
    assert min(Counter(problem["answer"] for problem in problems)[letter] for letter in "ABCD") > 30


def test_gpqa_order_depends_on_the_record_alone(folder):
    write_gpqa(folder, range(8))
    problems = get_benchmark("gpqa_diamond").load()
    assert (
        "".join(problem["answer"] for problem in problems) == "AADAADDA"
    )  # A new order would change published scores.
    write_gpqa(folder, [7, 3], delimiter=";")
    assert get_benchmark("gpqa_diamond").load() == [problems[7], problems[3]]


def test_a_repeated_id_is_refused(folder):
    write_gpqa(folder, [1, 2, 1])
    with pytest.raises(R2TError, match="2 rows with the id rec1"):
        get_benchmark("gpqa_diamond").load()


PACKED_TASK = gzip.compress(json.dumps(TASK).encode())
VISION_ROW = {"id": "1", "question": "What?\n<image1>", "options": [], "answer": "2", "subject": "logic", "level": 1}


@pytest.mark.parametrize(
    ("source", "files", "message"),
    [
        ("aime25", {}, "R2T_DATA is set, but .*aime_2025.jsonl does not exist"),
        ("aime25", {"aime_2025.jsonl": b""}, "has no rows"),
        ("aime25", {"aime_2025.jsonl": b'{"problem_idx": 1, "problem": "p"}'}, "line 1: 'answer' is missing"),
        ("bigcodebench", {"bigcodebench.jsonl.gz": PACKED_TASK[:-9]}, "is damaged"),
        ("bigcodebench_hard", {"bigcodebench.jsonl.gz": PACKED_TASK}, "hard_task_ids.json does not exist"),
        ("bigcodebench_hard", {"bigcodebench.jsonl.gz": PACKED_TASK, "hard_task_ids.json": b"[1"}, "a JSON list"),
        ("bigcodebench_hard", {"bigcodebench.jsonl.gz": PACKED_TASK, "hard_task_ids.json": b'["x"]'}, "lists x"),
        (
            "mathvision",
            {"mathvision/testmini.jsonl": json.dumps({**VISION_ROW, "image": "1.jpg"}).encode()},
            "Cannot read the image .*1.jpg",
        ),
        ("aime24", {}, "Choose from aime25"),
    ],
)
def test_faults_in_the_data_folder_are_named(folder, source, files, message):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    with pytest.raises(R2TError, match=message):
        get_benchmark(source).load()


def test_the_hub_gives_the_same_problems_as_a_folder(hub, tmp_path, monkeypatch):
    hub["MathArena/aime_2026", "train"] = [AIME_ROW]
    hub["Idavidrein/gpqa", "gpqa_diamond.csv"] = write_gpqa(tmp_path, range(3))
    hub["bigcode/bigcodebench", "v0.1.4"] = hub["bigcode/bigcodebench-hard", "v0.1.4"] = [TASK]
    (tmp_path / "aime_2026.jsonl").write_text(json.dumps(AIME_ROW))
    (tmp_path / "bigcodebench.jsonl.gz").write_bytes(PACKED_TASK)
    (tmp_path / "hard_task_ids.json").write_text('["text"]')
    benchmarks = [get_benchmark(name) for name in ("aime26", "gpqa_diamond", "bigcodebench", "bigcodebench_hard")]
    from_hub = [benchmark.load() for benchmark in benchmarks]
    monkeypatch.setenv("R2T_DATA", str(tmp_path))
    assert [benchmark.load() for benchmark in benchmarks] == from_hub


def test_transparent_hub_images_are_put_on_white(hub):
    hub["MathLLMs/MathVision", "testmini"] = [{**VISION_ROW, "decoded_image": PIL.Image.new("RGBA", (2, 2))}]
    [problem] = get_benchmark("mathvision").load()
    assert problem["image"].getpixel((0, 0)) == (255, 255, 255)
    assert problem["prompt"].endswith("\n\nWhat?")


def test_a_gated_data_set_says_how_to_get_access(hub):
    # Built without its HTTP response, whose type depends on the library's version.
    hub["Idavidrein/gpqa", "gpqa_diamond.csv"] = GatedRepoError.__new__(GatedRepoError)
    with pytest.raises(R2TError, match=r"Idavidrein/gpqa is gated\. Accept its terms .*HF_TOKEN"):
        get_benchmark("gpqa_diamond").load()


def test_an_unreachable_hub_names_the_alternative(hub):
    hub["MathArena/aime_2025", "train"] = ConnectionError("no route")
    with pytest.raises(R2TError, match=r"no route.*R2T_DATA"):
        get_benchmark("aime25").load()


def test_a_fine_grained_tokens_refusal_is_not_called_a_connection_fault(hub):
    # As huggingface_hub raises it: the 403 survives only as the cause.
    refusal = HfHubHTTPError.__new__(HfHubHTTPError)
    refusal.response = SimpleNamespace(status_code=403)
    error = LocalEntryNotFoundError("Please check your connection and try again.")
    error.__cause__ = refusal
    hub["Idavidrein/gpqa", "gpqa_diamond.csv"] = error
    with pytest.raises(R2TError, match=r"fine-grained.*gated repositories") as raised:
        get_benchmark("gpqa_diamond").load()
    assert "connection" not in str(raised.value)


def test_the_commit_that_the_hub_served_is_recorded(hub, tmp_path):
    snapshot = tmp_path / "snapshots" / ("ab" * 20)
    snapshot.mkdir(parents=True)
    hub["Idavidrein/gpqa", "gpqa_diamond.csv"] = write_gpqa(snapshot, range(3))
    record = get_benchmark("gpqa_diamond").load().record()
    assert (record["source"], record["revision"]) == ("hf://Idavidrein/gpqa/gpqa_diamond.csv", "ab" * 20)


def test_one_question_with_two_pictures_is_two_problems(hub):
    rows = [
        VISION_ROW | {"id": str(number), "decoded_image": PIL.Image.new("RGB", (2, 2), colour)}
        for number, colour in enumerate(["red", "blue", "red"])
    ]
    hub["MathLLMs/MathVision", "testmini"] = rows
    problems = get_benchmark("mathvision").load()
    assert ([problem["id"] for problem in problems], problems.merged) == (["0", "1"], 1)
    hub["MathLLMs/MathVision", "testmini"] = [
        rows[0],
        rows[2] | {"id": "1", "decoded_image": PIL.Image.new("RGB", (2, 2))},
    ]
    assert get_benchmark("mathvision").load().record()["digest"] != problems.record()["digest"]


@pytest.fixture
def hub_set(tmp_path, monkeypatch):
    """The real `load_dataset`, reading `me/sums` from a folder. It has two configs, and one of them two splits."""
    repository = tmp_path / "sums"
    repository.mkdir()
    splits = {"main": ["train", "test"], "extra": ["train"]}
    configs = [
        {"config_name": config, "data_files": [{"split": name, "path": f"{config}-{name}.jsonl"} for name in names]}
        for config, names in splits.items()
    ]
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for config, names in splits.items():
        for name in names:
            row = {"question": f"{config} {name}?", "answer": "6 + 7 = 13\n#### 13"}
            (repository / f"{config}-{name}.jsonl").write_text(json.dumps(row))
    load = datasets.load_dataset

    def load_from_folder(name, config, split, revision):
        assert (name, revision) == ("me/sums", None)
        return load(str(repository), config, split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_from_folder)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def test_a_hub_data_set_is_read_by_config_and_split(hub_set):
    problems = get_benchmark("custom", "hf://me/sums", {"config": "main", "split": "test"}).load()
    assert [(problem["problem"], problem["answer"]) for problem in problems] == [("main test?", "13")]
    assert problems.record()["source"] == "hf://me/sums (config main, split test)"
    assert get_benchmark("custom", "hf://me/sums", {"config": "extra"}).load()[0]["problem"] == "extra train?"


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("hf://me/sums", {}, "main.*extra.*config=NAME"),
        ("hf://me/sums", {"config": "main"}, "has the splits train, test.*split=NAME"),
        ("hf://me/sums", {"config": "main", "split": "dev"}, "Unknown split.*split=NAME"),
        ("hf://sums", {}, "hf://OWNER/NAME"),
    ],
)
def test_a_config_or_split_is_never_guessed(hub_set, name, metadata, message):
    with pytest.raises(R2TError, match=message):
        get_benchmark("custom", name, metadata)


def test_offline_a_revision_is_never_replaced_by_the_one_cached_last(tmp_path, monkeypatch):
    old, new = "a" * 40, "b" * 40
    (tmp_path / "sums").mkdir()
    (tmp_path / "sums/train.jsonl").write_text(json.dumps({"question": "new?", "answer": "1"}))
    built = datasets.load_dataset_builder(str(tmp_path / "sums"), cache_dir=str(tmp_path / "built"))
    built.download_and_prepare()
    shutil.copytree(built.cache_dir, tmp_path / "cache/me___sums/default/0.0.0" / new)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert get_benchmark("custom", f"hf://me/sums@{new}").load().record()["revision"] == new
    with pytest.raises(R2TError, match=f"cached last is of the revision {new}"):
        get_benchmark("custom", f"hf://me/sums@{old}")
    with pytest.raises(R2TError, match="give the commit in place of v1"):
        get_benchmark("custom", "hf://me/sums@v1")
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, revision: SimpleNamespace(sha=new))
    assert get_benchmark("custom", "hf://me/sums@v2").load()[0]["problem"] == "new?"


def test_a_rate_limit_is_not_called_a_connection_fault(hub):
    limited = HfHubHTTPError.__new__(HfHubHTTPError)
    limited.response = SimpleNamespace(status_code=429)
    hub["MathArena/aime_2025", "train"] = error = ConnectionError("Couldn't reach the Hub")
    error.__cause__ = limited
    with pytest.raises(R2TError, match=r"rate limit.*HF_TOKEN") as raised:
        get_benchmark("aime25").load()
    assert "connection" not in str(raised.value)
