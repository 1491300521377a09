"""study.json: every cell of a study, and the lm-eval output folder of each one that is finished.

A study saves its manifest before it touches any cell, with every cell that it may write as pending, and again after
each cell. Saving a changed manifest removes the folder's report, so neither can outlive what it describes.
"""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, model_validator

from r2t_lmeval import legacy
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import MEGABYTE, read_text, write_atomically
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.spec import Mode

FILE_NAME = "study.json"
FORMAT_VERSION = 3
SIZE_LIMIT = 16 * MEGABYTE
BASELINE, R2T = "baseline", "R2T"  # The names of the unprimed condition and of the main one.

# `derailed` cells were left out after the probe. A cell is the `same` if its context equals the baseline's.
Status = Literal["pending", "finished", "derailed", "same"]

# The files of a report, so that they can be removed without touching a user's own.
PAGE, SAMPLES_PAGE, TEX, TABLE_TEX = "report.html", "samples/{}.samples.html", "table.tex", "tables/r2t-{}.tex"
FIGURE, FIGURE_FORMATS = "figures/{}.{}", ("pdf", "svg")
FIGURES = DIFFERENCES, BUDGET, GEOMETRY, MATH_VISION = "differences", "budget", "figure1-geometry", "figure3-mathvision"
CELLS_CSV, POOLED_CSV = "table.csv", "pooled.csv"
GEOMETRY_CSV, BUDGET_CSV = FIGURE.format(GEOMETRY, "csv"), FIGURE.format(BUDGET, "csv")


class Cell(BaseModel):
    """One task in one mode under one condition."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: str  # The row's label.
    lm_eval_task: str
    mode: Mode
    condition: str  # BASELINE, R2T, or any other name, such as "random" or "scale=0.5".
    # Its method arguments, which the run's record must agree with, and its own system_instruction and gen_kwargs.
    # With a rotation of "none", it changes the baseline and not R2T.
    arguments: dict[str, JsonValue] = {}
    control: bool = False  # R2T is tested against each control.
    status: Status = "pending"
    folder: str | None = None  # Relative to the study's folder.
    results: str | None = None  # The dated name of the results file, which a later run in the folder will not have.
    command: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.status == "finished") != (self.folder is not None):
            raise ValueError("a cell has a folder if and only if it is finished")
        if self.condition == BASELINE and self.status in ("derailed", "same"):
            raise ValueError(f"a baseline cannot be {self.status}")
        return self

    @property
    def key(self) -> tuple[str, str, str]:
        return self.task, self.mode, self.condition


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    note: str = ""
    models: dict[Mode, str]  # One or both.
    hold_out: str = "benchmark"  # The study's own. A condition's arguments may name another.
    rotations: dict[Mode, str] = {}  # Files, relative to the study's folder. A mode has none until it is fitted.
    reused_rotations: dict[Mode, str] = {}  # Where those came from that the study copied and did not fit.
    probes: dict[Mode, dict[str, ProbeResult]] = {}  # By mode and then by condition.
    cells: list[Cell]  # Tasks and conditions are reported in this order.
    # The paper's figures, by task label, then base, base_r2t, reasoning or reasoning_r2t, then acc (%) or tokens.
    paper: dict[str, dict[str, dict[str, float]]] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.cells or len({cell.key for cell in self.cells}) < len(self.cells):
            raise ValueError("it lists no cell, or one twice")
        if any(cell.mode not in self.models for cell in self.cells):
            raise ValueError("a cell's mode has no model")
        return self

    def with_cell(self, cell: Cell) -> Manifest:
        """With `cell` in place of the one of the same task, mode and condition."""
        index = [each.key for each in self.cells].index(cell.key)
        return self.model_copy(update={"cells": [*self.cells[:index], cell, *self.cells[index + 1 :]]})

    def save(self, folder: Path) -> None:
        checked = Manifest.model_validate(self.model_dump(warnings=False))  # model_copy checks nothing.
        content = json.dumps({"format_version": FORMAT_VERSION, **checked.model_dump()}, indent=2) + "\n"
        path = folder / FILE_NAME
        if path.exists() and path.read_bytes() != content.encode():
            remove_report(folder)
        write_atomically(path, content)

    @classmethod
    def load(cls, folder: Path) -> Manifest:
        path = folder / FILE_NAME
        if not path.exists():
            raise R2TError(f"{folder} is not a study: it holds no {FILE_NAME}. Give the --output of `r2t study`.")
        text = read_text(path, SIZE_LIMIT, "study manifest")
        try:
            fields = json.loads(text)
            version = fields.pop("format_version")
            if version not in (1, 2, FORMAT_VERSION):
                raise R2TError(
                    f"{path} has format version {version!r}, and this r2t-lmeval reads up to version {FORMAT_VERSION}. "
                    "Use the r2t-lmeval that wrote it."
                )
            return cls.model_validate(legacy.upgrade_manifest(fields) if version == 1 else fields)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise R2TError(f"{path} is damaged. Run `r2t study` again to rewrite it. {error}") from error


def condition_name(mode: str, condition: str) -> str:
    """Base, Base+R2T, Base+random and so on."""
    return mode.capitalize() + ("" if condition == BASELINE else f"+{condition}")


def remove_report(folder: Path) -> None:
    names = [PAGE, TEX, CELLS_CSV, POOLED_CSV, GEOMETRY_CSV, BUDGET_CSV]
    names += [FIGURE.format(name, kind) for name in FIGURES for kind in FIGURE_FORMATS]
    names += [SAMPLES_PAGE.format("*"), TABLE_TEX.format("*")]
    try:
        for path in [path for name in names for path in folder.glob(name)]:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise R2TError(f"Cannot replace {error.filename}: {error.strerror}. Fix that and run again.") from error
