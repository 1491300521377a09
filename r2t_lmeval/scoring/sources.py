"""Where a benchmark's rows come from: the folder in R2T_DATA if that is set, else the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import MEGABYTE
from r2t_lmeval.problems import HUB_PREFIX
from r2t_lmeval.scoring.binary_tables import SIZE_LIMIT, arrow_rows
from r2t_lmeval.scoring.problem_set import DataSource
from r2t_lmeval.scoring.rows import Row
from r2t_lmeval.scoring.tables import read_table

if TYPE_CHECKING:
    import datasets

DATA_FILE = "data file"

_OWN_COPY = "set R2T_DATA to a folder that holds a copy"
_HUB_NAME = re.compile(rf"{HUB_PREFIX}(?:datasets/)?(?P<dataset>[\w.-]+/[\w.-]+)/?(?:@(?P<revision>\S+))?")


def local_file(name: str) -> Path | None:
    """Return the file in R2T_DATA, or None if that is unset. Two sources are never mixed: their wordings differ."""
    folder = os.environ.get("R2T_DATA")
    if not folder:
        return None
    path = Path(folder).expanduser() / name
    if not path.is_file():
        raise R2TError(f"R2T_DATA is set, but {path} does not exist. Put it there, or unset R2T_DATA to use the Hub.")
    return path


def local_rows(path: Path, columns: Sequence[str]) -> tuple[list[dict[str, Any]], DataSource]:
    """Return the named columns of a benchmark's file."""
    return _selected(read_table(path, [[name] for name in columns], DATA_FILE), columns), DataSource(str(path))


def hub_rows(dataset: str, split: str, columns: Sequence[str]) -> tuple[list[dict[str, Any]], DataSource]:
    """Return the named columns of a benchmark on the Hub, with its images decoded."""
    import datasets

    with _explained_hub_errors(dataset, _OWN_COPY):
        table = datasets.load_dataset(dataset, split=split)
    rows = [Row.of(f"{dataset}, row {number}", row.items(), "arrow") for number, row in enumerate(table, start=1)]
    return _selected(rows, columns), _hub_source(dataset, table, split=split)


def hub_file(dataset: str, name: str) -> tuple[Path, DataSource]:
    import huggingface_hub

    with _explained_hub_errors(dataset, _OWN_COPY):
        path = huggingface_hub.hf_hub_download(dataset, name, repo_type="dataset")
    return Path(path), DataSource(f"{HUB_PREFIX}{dataset}/{name}", _commit_in(str(path)))


def hub_table(name: str, config: str | None, split: str | None) -> tuple[list[Row], DataSource]:
    """Return the rows of `hf://OWNER/NAME`, which may end in `@REVISION`. A config or split is never guessed."""
    import datasets

    found = _HUB_NAME.fullmatch(name)
    if not found:
        raise R2TError(f"{name} is not of the form hf://OWNER/NAME. Give a config or a split in --metadata.")
    dataset = found["dataset"]
    with _explained_hub_errors(dataset, "download it and name the file"):
        table = datasets.load_dataset(dataset, config, split=split, revision=found["revision"])
    if isinstance(table, datasets.DatasetDict):
        if len(table) != 1:
            raise R2TError(f"{name} has the splits {', '.join(table)}. Choose one with --metadata split=NAME.")
        [(split, table)] = table.items()
    source = _hub_source(dataset, table, config=config, split=split)
    content = table.with_format("arrow")[:]
    if content.nbytes > SIZE_LIMIT:
        raise R2TError(
            f"{source.name} is over the limit of {SIZE_LIMIT // MEGABYTE} MB. "
            f"""Take a part of it, as with --metadata '{{"split": "{split}[:1000]"}}'."""
        )
    if not content.num_rows:
        raise R2TError(f"{source.name} has no rows. Choose another split.")
    return arrow_rows(content, source.name), source


def _hub_source(dataset: str, table: "datasets.Dataset", **choices: str | None) -> DataSource:
    chosen = ", ".join(f"{kind} {name}" for kind, name in choices.items() if name)
    revision = _commit_in(table.cache_files[0]["filename"]) if table.cache_files else None
    return DataSource(f"{HUB_PREFIX}{dataset} ({chosen})", revision)


def _commit_in(cached_file: str) -> str | None:
    """Both libraries keep a download in a folder that is named for its commit, and so know it offline too."""
    folder = Path(cached_file).parent.name
    return folder if re.fullmatch("[0-9a-f]{40}", folder) else None


def _selected(rows: Sequence[Row], columns: Sequence[str]) -> list[dict[str, object]]:
    for row in rows:
        for column in columns:
            if row.cell(column) in (None, ""):
                raise R2TError(f"{row.place}: '{column}' is missing or empty. The columns are {', '.join(columns)}.")
    return [{column: row.cell(column) for column in columns} for row in rows]


@contextmanager
def _explained_hub_errors(dataset: str, alternative: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise their HTTP client's errors too, and have changed client before.
        raise R2TError(_hub_fault(dataset, error, alternative)) from error


def _hub_fault(dataset: str, error: Exception, alternative: str) -> str:
    # huggingface_hub reports a 403 as a fault of the connection, and keeps the real one as its cause.
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    kinds = {type(each).__name__ for each in chain}
    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in chain}
    reason = " ".join(str(error).split())[:400]
    if "GatedRepoError" in kinds or "gated dataset" in reason:
        return (
            f"{dataset} is gated. Accept its terms on its Hugging Face Hub page, then run `hf auth login` or set "
            f"HF_TOKEN. Or {alternative}."
        )
    if 403 in statuses:
        return (
            f"The Hugging Face Hub does not let your token read {dataset} (403). If the token is fine-grained, give "
            f"it read access to public gated repositories in its settings, or use a read token. Or {alternative}."
        )
    if "DatasetNotFoundError" in kinds or statuses & {401, 404}:
        cure = "Check its name and revision, and that your token is valid"
    elif isinstance(error, ValueError) and not isinstance(error, OSError):
        cure = "Name its config and split with --metadata config=NAME split=NAME"
    else:
        cure = "Check the connection"
    return (
        f"Cannot load {dataset} from the Hugging Face Hub ({type(error).__name__}: {reason}). {cure}, or {alternative}."
    )
