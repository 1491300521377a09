"""The rotation file: safetensors holding the pairs, with their provenance in its metadata."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError, hub_error
from r2t_lmeval.files import MEGABYTE, check_size


@dataclass(frozen=True)
class Origin:
    """The problem behind a pair. Both are digests, since rotation files hold no problem text."""

    benchmark: str
    problem: str  # Of the text less its white space.
    wording: str = ""  # Of the text less its case and punctuation too.


@dataclass(frozen=True)
class Source:
    """One task of a fit."""

    label: str
    benchmark: str
    tried: int
    kept: int
    wordings: list[str] = field(default_factory=list)  # Of all its problems, tried or not.


@dataclass(frozen=True)
class Provenance:
    model: str  # The checkpoint that gave e_in, and the only one that may be primed.
    weights: dict[str, list[str]]  # Its fingerprint, which survives moving or renaming it.
    reasoning_model: str
    mode: str
    think_open: str
    think_close: str
    settings: str  # A digest of the fit's arguments, by which a rerun knows its own file.
    sources: list[Source]
    origins: list[Origin]  # One per pair.
    traces: str = "correct"  # Which were kept: the "correct" ones, the "wrong" ones or "all".


FORMAT_VERSION = 2
# Fields with these values are not stored, and so are not in the digest.
DEFAULTS = {"wording": "", "wordings": [], "traces": "correct"}
SIZE_LIMIT = 1024 * MEGABYTE
# With one slash too, which is what a `Path` makes of it.
HUB_FILE = re.compile(r"hf://?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")

Contents = tuple[np.ndarray, np.ndarray, Provenance | None, str, str]  # inputs, thinking, provenance, solver, pairs


def content_digest(inputs: np.ndarray, thinking: np.ndarray, provenance: object) -> str:
    """`provenance` is as it is stored."""
    return digest(inputs.shape, inputs.tobytes(), thinking.tobytes(), provenance)


def encode(inputs: np.ndarray, thinking: np.ndarray, provenance: Provenance | None, solver: str, pairs: str) -> bytes:
    if inputs.nbytes + thinking.nbytes > SIZE_LIMIT - 100 * MEGABYTE:
        raise R2TError(f"These pairs would not fit a rotation file's {SIZE_LIMIT // MEGABYTE} MB. Fit fewer of them.")
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "digest": content_digest(inputs, thinking, as_json(provenance)),
        "provenance": json.dumps(as_json(provenance)),
        "solver": solver,
        "pairs": pairs,
    }
    return safetensors.numpy.save({"input": inputs, "thinking": thinking}, metadata)


def locate(name: str) -> Path:
    """Return where a file is, having downloaded it if it is on the Hub."""
    if not name.startswith("hf:/"):
        return Path(name).expanduser()
    parts = HUB_FILE.fullmatch(name)
    if not parts:
        raise R2TError(f"{name} does not name a file on the Hub. Write hf://OWNER/REPO/FILE.")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(parts["repo"], parts["file"], revision=parts["revision"]))
    except Exception as error:  # The library raises its HTTP client's errors too.
        raise hub_error(name, error, "download it and give its path") from error


def read(path: Path) -> Contents:
    check_size(path, SIZE_LIMIT, "rotation file")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in ("input", "thinking") if name in set(file.keys())}
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise R2TError(f"The rotation file {path} has format {metadata['format_version']}. Upgrade r2t-lmeval.")
        inputs, thinking = tensors["input"], tensors["thinking"]
        provenance = _parse_provenance(metadata["provenance"])
        if not np.isfinite(inputs).all() or not np.isfinite(thinking).all():
            raise ValueError("it holds numbers that are not finite")
        if content_digest(inputs, thinking, as_json(provenance)) != metadata["digest"]:
            raise ValueError("its contents do not match their digest")
        return inputs, thinking, provenance, metadata["solver"], metadata["pairs"]
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise R2TError(
            f"{path} is damaged or is not a rotation file ({cause}). Copy it again, or make one with `r2t fit`."
        ) from error


def as_json(provenance: Provenance | None) -> dict[str, object] | None:
    def without_defaults(fields: list[tuple[str, object]]) -> dict[str, object]:
        return {name: value for name, value in fields if (name, value) not in DEFAULTS.items()}

    return None if provenance is None else dataclasses.asdict(provenance, dict_factory=without_defaults)


def _parse_provenance(text: str) -> Provenance | None:
    fields = json.loads(text)
    if fields is None:
        return None
    fields["sources"] = [Source(**source) for source in fields["sources"]]
    fields["origins"] = [Origin(**origin) for origin in fields["origins"]]
    return Provenance(**fields)
