"""What a `problems` string names, and when two problems are the same one.

The loader, leave-out and the analysis all go by this one identity.
"""

import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from r2t_lmeval.digest import digest

HUB_PREFIX = "hf://"
IMAGE_PLACEHOLDER = "<image>"  # Where an image goes in a problem's text.
TEXT_FIELDS = ("problem", "question", "instruct_prompt", "prompt", "query", "input", "text")
SPACING = re.compile(r"(?<!\d) | (?!\d)")  # Not between digits: the list 1 2 is not 12.


def is_hub_name(problems: str) -> bool:
    """Tell `hf://OWNER/NAME` from a path. It must stay a string, since `Path` would drop one of its slashes."""
    return problems.startswith(HUB_PREFIX)


def short_label(problems: str) -> str:
    """Return `gsm8k_test` for `data/gsm8k_test.jsonl.gz`, and `gsm8k` for `hf://openai/gsm8k@REVISION`."""
    if is_hub_name(problems):
        return Path(problems.partition("@")[0]).name
    path = Path(problems)
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def problem_text(doc: Mapping[str, Any]) -> str | None:
    """The text of a task's document, if it has a field by one of the usual names."""
    texts = {name.lower(): value for name, value in doc.items() if isinstance(value, str)}
    return next((texts[name] for name in TEXT_FIELDS if name in texts), None)


def listed_options(options: Sequence[object]) -> str:
    return "\n".join(f"{letter}) {option}" for letter, option in zip(string.ascii_uppercase, options, strict=False))


def statement(doc: Mapping[str, Any]) -> str | None:
    """The problem's text, with any options in one order, whichever order it listed them in."""
    text, options = problem_text(doc), doc.get("options")
    if text is None or not isinstance(options, list) or not options:
        return text
    in_order = sorted(without_spacing(str(option)) for option in options)
    return f"{text.removesuffix(listed_options(options)).rstrip()}\n\n{listed_options(in_order)}"


def without_spacing(text: str) -> str:
    return SPACING.sub("", " ".join(unicodedata.normalize("NFC", text).split()))


def problem_identity(text: str, image: str = "") -> str:
    """A digest of a `statement`, and of the `image` digest if there is one. Case counts, since R is not r."""
    return digest(without_spacing(text), image)[:32]
