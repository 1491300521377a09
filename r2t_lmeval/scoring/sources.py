"""Where problems come from, R2T_DATA or the Hugging Face Hub, and the set that they make, with each problem once."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError, hub_error
from r2t_lmeval.files import MEGABYTE
from r2t_lmeval.problems import HUB_PREFIX, problem_identity, statement, without_spacing
from r2t_lmeval.scoring.equivalence import group_votes
from r2t_lmeval.scoring.grading import option_letters
from r2t_lmeval.scoring.tables import SIZE_LIMIT, Row, arrow_rows, read_table

if TYPE_CHECKING:
    import datasets

DATA_FILE = "data file"
MOST_NAMED_ROWS = 100
FEW_ROWS = 10

_OWN_COPY = "set R2T_DATA to a folder that holds a copy"
_HUB_NAME = re.compile(rf"{HUB_PREFIX}(?:datasets/)?(?P<dataset>[\w.-]+/[\w.-]+)/?(?:@(?P<revision>\S+))?")

logger = logging.getLogger(__name__)


class DataSource(NamedTuple):
    name: str  # A path, or hf://OWNER/NAME with any config and split.
    revision: str | None = None  # The Hub's commit.


class Entry(NamedTuple):
    """A problem, and the place where it was listed."""

    place: str
    problem: dict[str, Any]
    options: Sequence[str] = ()


class ProblemSet(list[dict[str, Any]]):
    """Each problem has `id`, `problem` (its own text), `prompt` (the user message) and `answer` (the gold)."""

    def __init__(self, problems: Iterable[dict[str, Any]], source: DataSource, published_size: int | None) -> None:
        super().__init__(problems)
        self.source = source
        self.published_size = published_size
        self.merged = 0  # How many rows repeated an earlier problem.
        self.left_out = 0  # How many rows could not be used.

    @property
    def has_published_size(self) -> bool:
        return self.published_size in (None, len(self))

    def record(self) -> dict[str, object]:
        """Say what was loaded. The digest depends on the problems alone, and not on where they were kept."""
        content = [problem | {"image": _pixels(problem)} if "image" in problem else problem for problem in self]
        return {
            "source": self.source.name,
            "revision": self.source.revision,
            "digest": digest(content),
            "problems": len(self),
            "published_problems": self.published_size,
        }


def collect(
    entries: Sequence[Entry], source: DataSource, published_size: int | None = None, faults: Sequence[str] = ()
) -> ProblemSet:
    """Keep the first entry of each problem. `faults` has a message for each row that made no entry.

    Those rows are left out, as is a problem with two gold answers. That may be half of a small file, or a
    quarter of a large one: with more, a column is wrong or the file is damaged, and the rest cannot be trusted.
    """
    check_ids((entry.problem for entry in entries), source)
    rows, faults, kept = len(entries) + len(faults), list(faults), []
    by_identity = defaultdict(list)
    for entry in entries:
        text = statement(entry.problem | {"options": list(entry.options)}) or ""
        by_identity[problem_identity(text, _pixels(entry.problem))].append(entry)
    for copies in by_identity.values():
        if len(copies) == 1 or _agree(copies):
            kept.append(copies[0].problem)
        else:
            golds = " and ".join(map(repr, dict.fromkeys(entry.problem["answer"] for entry in copies)))
            cure = "Correct one, or delete it."
            faults += [f"{entry.place}: this problem is listed with the answers {golds}. {cure}" for entry in copies]
    if len(faults) > min(rows / 2, max(rows / 4, FEW_ROWS)):
        raise R2TError(f"{faults[0]} In all, {len(faults)} of {rows} rows cannot be used, too many to leave out.")
    problems = ProblemSet(kept, source, published_size)
    problems.left_out, problems.merged = len(faults), rows - len(faults) - len(kept)
    if faults:
        named = "\n".join(faults[:MOST_NAMED_ROWS])
        logger.warning("%s: left out %d of %d rows, among them:\n%s", source.name, len(faults), rows, named)
    if problems.merged:
        message = "%s: merged %d of %d rows, which repeat an earlier problem. For more samples, set repeats."
        logger.warning(message, source.name, problems.merged, rows)
    return problems


def check_ids(problems: Iterable[dict[str, object]], source: DataSource) -> None:
    for problem_id, count in Counter(problem["id"] for problem in problems).items():
        if count > 1:
            raise R2TError(f"{source.name} has {count} rows with the id {problem_id}. Keep one of them.")


def _agree(copies: Sequence[Entry]) -> bool:
    """Tell whether the copies of a problem have one gold answer, though they list their options in other orders."""
    if not copies[0].options:
        return len(set(group_votes([entry.problem["answer"] for entry in copies]))) == 1
    letters = option_letters(len(copies[0].options))
    return len({without_spacing(entry.options[letters.find(entry.problem["answer"])]) for entry in copies}) == 1


def _pixels(problem: dict[str, Any]) -> str:
    return digest(problem["image"].size, problem["image"].tobytes()) if "image" in problem else ""


def local_file(name: str) -> Path | None:
    """Return the file in R2T_DATA, or None if that is unset. Two sources are never mixed: their wordings differ."""
    folder = os.environ.get("R2T_DATA")
    if not folder:
        return None
    path = Path(folder).expanduser() / name
    if not path.is_file():
        raise R2TError(f"R2T_DATA is set, but {path} does not exist. Put it there, or unset R2T_DATA to use the Hub.")
    return path


def published_rows(
    file: str, dataset: str, split: str, columns: Sequence[str]
) -> tuple[list[dict[str, Any]], DataSource]:
    """Return the named columns of a benchmark: of its `file` in R2T_DATA, or else from the Hub, with images decoded."""
    if path := local_file(file):
        rows, source = read_table(path, [[name] for name in columns], DATA_FILE), DataSource(str(path))
    else:
        import datasets

        with _explained_hub_errors(dataset, _OWN_COPY):
            table = datasets.load_dataset(dataset, split=split)
        rows = [Row.of(f"{dataset}, row {number}", row.items(), "arrow") for number, row in enumerate(table, start=1)]
        source = _hub_source(dataset, table, split=split)
    for row, column in product(rows, columns):
        if row.cell(column) in (None, ""):
            raise R2TError(f"{row.place}: '{column}' is missing or empty. The columns are {', '.join(columns)}.")
    return [{column: row.cell(column) for column in columns} for row in rows], source


def published_file(dataset: str, name: str) -> tuple[Path, DataSource]:
    if local := local_file(name):
        return local, DataSource(str(local))
    import huggingface_hub

    with _explained_hub_errors(dataset, _OWN_COPY):
        path = huggingface_hub.hf_hub_download(dataset, name, repo_type="dataset")
    return Path(path), DataSource(f"{HUB_PREFIX}{dataset}/{name}", _commit_in(str(path)))


def hub_table(name: str, config: str | None, split: str | None) -> tuple[list[Row], DataSource]:
    """Return the rows of `hf://OWNER/NAME`, which may end in `@REVISION`. A config or split is never guessed."""
    import datasets
    import huggingface_hub

    found = _HUB_NAME.fullmatch(name)
    if not found:
        raise R2TError(f"{name} is not of the form hf://OWNER/NAME. Give a config or a split in --metadata.")
    dataset, commit = found["dataset"], found["revision"]
    if commit and not re.fullmatch("[0-9a-f]{7,40}", commit):
        with _explained_hub_errors(dataset, f"give the commit in place of {commit}, which also works offline"):
            commit = huggingface_hub.dataset_info(dataset, revision=commit).sha
    with _explained_hub_errors(dataset, "download it and name the file"):
        table = datasets.load_dataset(dataset, config, split=split, revision=commit)
    if isinstance(table, datasets.DatasetDict):
        if len(table) != 1:
            raise R2TError(f"{name} has the splits {', '.join(table)}. Choose one with --metadata split=NAME.")
        [(split, table)] = table.items()
    source = _hub_source(dataset, table, config=config, split=split)
    # When the Hub does not answer, `datasets` loads whichever revision it cached last.
    if commit and not (source.revision or "").startswith(commit):
        raise R2TError(
            f"Cannot load {name}: the Hub was not reached, and the copy that was cached last is of the revision "
            f"{source.revision}. Run it with a connection and without HF_HUB_OFFLINE, or download it and name the file."
        )
    content = table.with_format("arrow")[:]
    if content.nbytes > SIZE_LIMIT:
        raise R2TError(
            f"{source.name} is over the limit of {SIZE_LIMIT // MEGABYTE} MB. "
            f"""Take a part of it, as with --metadata '{{"split": "{split}[:1000]"}}'."""
        )
    if not content.num_rows:
        raise R2TError(f"{source.name} has no rows. Choose another split.")
    return arrow_rows(content, source.name), source


def _hub_source(dataset: str, table: datasets.Dataset, **choices: str | None) -> DataSource:
    chosen = ", ".join(f"{kind} {name}" for kind, name in choices.items() if name)
    revision = _commit_in(table.cache_files[0]["filename"]) if table.cache_files else None
    return DataSource(f"{HUB_PREFIX}{dataset} ({chosen})", revision)


def _commit_in(cached_file: str) -> str | None:
    """Both libraries keep a download in a folder that is named for its commit, and so know it offline too."""
    folder = Path(cached_file).parent.name
    return folder if re.fullmatch("[0-9a-f]{40}", folder) else None


@contextmanager
def _explained_hub_errors(dataset: str, alternative: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise their HTTP client's errors too, and have changed client before.
        if isinstance(error, ValueError) and not isinstance(error, OSError):  # As for an unknown config or split.
            cure = f"Name its config and split with --metadata config=NAME split=NAME, or {alternative}"
            raise R2TError(f"Cannot load {dataset} ({' '.join(str(error).split())[:400]}). {cure}.") from error
        raise hub_error(dataset, error, alternative) from error
