"""Every benchmark by name: how to load its problems, how to ask them, and how to grade an answer."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pydantic

from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import MEGABYTE, read_text
from r2t_lmeval.problems import listed_options
from r2t_lmeval.scoring import custom, sources
from r2t_lmeval.scoring.extraction import BOX_INSTRUCTION
from r2t_lmeval.scoring.grading import Grader, option_letters
from r2t_lmeval.scoring.sources import Entry, ProblemSet
from r2t_lmeval.scoring.tables import read_table

if TYPE_CHECKING:
    from PIL.Image import Image

AIME_INSTRUCTION = f"{BOX_INSTRUCTION}\nIt is an integer from 0 to 999."
GPQA_INSTRUCTION = (
    "Work through this multiple-choice question step by step. "
    "End your response with a line of the form 'Answer: X', where X is A, B, C or D."
)
GPQA_CHOICES = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")
MATHVISION_FILE = "mathvision/testmini.jsonl"
MATHVISION_INSTRUCTION = (
    f"Solve the problem step by step. {BOX_INSTRUCTION} If there are options, box only the option's letter."
)
CODE_COLUMNS = (
    "task_id",
    "code_prompt",
    "complete_prompt",
    "instruct_prompt",
    "canonical_solution",
    "test",
    "entry_point",
)

# However many tags a row has, its figures are all in one picture.
_IMAGE_TAG = re.compile(r"<image\d*>")
_IMAGE_TAG_LINE = re.compile(rf"^(?:[ \t]*{_IMAGE_TAG.pattern})+[ \t]*(?:\n|$)", re.MULTILINE)


@dataclass(frozen=True)
class Benchmark:
    name: str  # The leave-one-out group.
    load: Callable[[], ProblemSet]
    grade: Grader | None  # None where answers are programs, which have to be run.


def get_benchmark(
    source: str, problems: str | Path | None = None, metadata: Mapping[str, object] | None = None
) -> Benchmark:
    """Return the benchmark called `source`. Only "custom" reads `problems`, and does so at once, to find its name."""
    published = {
        "aime25": Benchmark("aime25", partial(load_aime, 2025), Grader(anywhere=True)),
        "aime26": Benchmark("aime26", partial(load_aime, 2026), Grader(anywhere=True)),
        "gpqa_diamond": Benchmark("gpqa_diamond", load_gpqa, Grader(letters="ABCD")),
        "mathvision": Benchmark("mathvision", load_mathvision, Grader()),
        "bigcodebench": Benchmark("bigcodebench", partial(load_bigcodebench, "instruct"), None),
        "bigcodebench_complete": Benchmark("bigcodebench", partial(load_bigcodebench, "complete"), None),
        "bigcodebench_hard": Benchmark("bigcodebench", partial(load_bigcodebench, "instruct", hard=True), None),
    }
    if source in published:
        return published[source]
    if source != "custom":
        raise R2TError(f"There is no benchmark {source!r}. Choose from {', '.join(published)} and custom.")
    if problems is None:
        raise R2TError("""r2t_custom needs a file of problems: add --metadata '{"problems": "FILE"}'.""")
    settings = custom.CustomSettings.from_metadata(metadata or {})
    loaded = custom.read_problems(problems, settings)
    return Benchmark(custom.benchmark_name(loaded), lambda: loaded, Grader(settings.tolerance))


def load_aime(year: int) -> ProblemSet:
    """AIME, by MathArena's protocol (Balunović et al., 2025): ask for a box, and without one take the last number."""
    columns = ("problem_idx", "problem", "answer")
    rows, source = sources.published_rows(f"aime_{year}.jsonl", f"MathArena/aime_{year}", "train", columns)
    entries = []
    for row in rows:
        number, text, gold = str(row["problem_idx"]), row["problem"].strip(), str(row["answer"])
        problem = {"id": number, "problem": text, "prompt": f"{AIME_INSTRUCTION}\n\n{text}", "answer": gold}
        entries.append(Entry(f"{source.name}, problem {number}", problem))
    return sources.collect(entries, source, published_size=30)


def load_gpqa() -> ProblemSet:
    """GPQA Diamond (Rein et al., 2023) as in OpenAI's simple-evals: choices "A) ...", and a last line "Answer: X"."""
    # The Hub's own file, since `datasets` would read choices such as "None" as missing values.
    path, source = sources.published_file("Idavidrein/gpqa", "gpqa_diamond.csv")
    entries = []
    for row in read_table(path, [[name] for name in ("Record ID", "Question", *GPQA_CHOICES)], sources.DATA_FILE):
        record, question = row.text("Record ID"), row.text("Question")
        # A digest gives the same order in every run and Python version. Ordering columns, not texts, allows duplicates.
        digests = {column: hashlib.sha256(f"{record}/{column}".encode()).digest() for column in GPQA_CHOICES}
        order = sorted(GPQA_CHOICES, key=digests.__getitem__)
        options = [row.text(column) for column in order]
        prompt = f"{GPQA_INSTRUCTION}\n\n{question}\n\n{listed_options(options)}"
        problem = {"id": record, "problem": question, "prompt": prompt, "answer": "ABCD"[order.index("Correct Answer")]}
        entries.append(Entry(row.place, problem, options))
    return sources.collect(entries, source, published_size=198)


def load_mathvision() -> ProblemSet:
    """MATH-Vision testmini (Wang et al., 2024): one image, one box; an option's letter or its value counts."""
    path = sources.local_file(MATHVISION_FILE)
    columns = ("id", "question", "options", "answer", "subject", "level", "image" if path else "decoded_image")
    rows, source = sources.published_rows(MATHVISION_FILE, "MathLLMs/MathVision", "testmini", columns)
    problems = [
        _vision_problem(row, _read_image(path.parent / row["image"]) if path else row["decoded_image"]) for row in rows
    ]
    entries = [Entry(f"{source.name}, id {each['id']}", each, each["options"]) for each in problems]
    return sources.collect(entries, source, published_size=304)


def _vision_problem(row: Mapping[str, Any], image: Image) -> dict[str, Any]:
    options = [option.strip() for option in row["options"]]
    question = _IMAGE_TAG.sub("", _IMAGE_TAG_LINE.sub("", row["question"])).strip()
    return {
        "id": str(row["id"]),
        "problem": row["question"],
        "prompt": "\n\n".join(filter(None, [MATHVISION_INSTRUCTION, question, _vision_options(options)])),
        "answer": row["answer"],
        "image": _on_white(image),
        "options": options,
        "subject": row["subject"],
        "level": int(row["level"]),
    }


def _vision_options(options: Sequence[str]) -> str:
    letters = option_letters(len(options))
    if list(options) == list(letters):
        return ""
    return "\n".join(
        f"({letter}) {_IMAGE_TAG.sub(f'figure {letter}', option)}"
        for letter, option in zip(letters, options, strict=True)
    )


def _read_image(path: Path) -> Image:
    import PIL.Image

    try:
        with PIL.Image.open(path) as image:
            return image.copy()
    except (OSError, PIL.Image.DecompressionBombError) as error:
        raise R2TError(f"Cannot read the image {path} ({error}). Copy it again.") from error


def _on_white(image: Image) -> Image:
    """Return `image` as RGB. Merely dropping transparency can leave black lines on black."""
    import PIL.Image

    if not image.has_transparency_data:
        return image.convert("RGB")
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def load_bigcodebench(style: Literal["instruct", "complete"], hard: bool = False) -> ProblemSet:
    """BigCodeBench's tasks (Zhuo et al., 2024). Their prompt and their scoring belong to the executor."""
    from r2t_lmeval.scoring.executor import prompt

    dataset = "bigcode/bigcodebench-hard" if hard else "bigcode/bigcodebench"
    rows, source = sources.published_rows("bigcodebench.jsonl.gz", dataset, "v0.1.4", CODE_COLUMNS)
    if hard and (ids_path := sources.local_file("hard_task_ids.json")):
        rows = _listed_rows(rows, ids_path)
    problems = [
        {
            "id": row["task_id"],
            "problem": row["instruct_prompt"],  # In every variant, so that a task is known as the same problem.
            "prompt": prompt(row, style),
            "answer": row["canonical_solution"],
            **row,
        }
        for row in rows
    ]
    sources.check_ids(problems, source)
    # Not merged by text: tasks 1120 and 1121 are the same, and the official pass@1 and its tool need both.
    return ProblemSet(problems, source, published_size=148 if hard else 1140)


def _listed_rows(rows: list[dict[str, object]], ids_path: Path) -> list[dict[str, object]]:
    try:
        wanted = pydantic.TypeAdapter(set[str]).validate_json(read_text(ids_path, MEGABYTE, sources.DATA_FILE))
    except pydantic.ValidationError as error:
        raise R2TError(f'{ids_path} must be a JSON list of task ids, such as ["BigCodeBench/13"].') from error
    if unknown := wanted.difference(row["task_id"] for row in rows):
        raise R2TError(f"{ids_path} lists {min(unknown)}, which is not among the tasks. Copy both files again.")
    return [row for row in rows if row["task_id"] in wanted]
