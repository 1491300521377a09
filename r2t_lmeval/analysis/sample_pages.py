"""What goes on the page of one cell's samples: every one of them, right or wrong."""

import re
from collections.abc import Iterator

from r2t_lmeval.analysis.excerpts import Excerpt
from r2t_lmeval.analysis.manifest import BASELINE, samples_page
from r2t_lmeval.analysis.runs import Metric, TaskRun
from r2t_lmeval.analysis.studies import CellResult
from r2t_lmeval.digest import digest


def page_of(result: CellResult) -> str:
    """The page's path within the report. A cell that is the same as its baseline shares that one's."""
    cell = result.cell
    words = [result.study.label, cell.task, cell.mode, BASELINE if result.status == "same" else cell.condition]
    readable = "-".join(re.sub(r"[^\w.]+", "_", word, flags=re.ASCII).strip("._")[-40:] for word in words)
    return samples_page(f"{readable}-{digest(words)[:6]}")


def entries(run: TaskRun, metric: Metric, *, withheld: bool) -> Iterator[tuple[int, float, Excerpt]]:
    """Each problem's doc_id, score and excerpt."""
    problems = run.by_filter[metric.filter]
    for doc_id, score in run.values(metric).items():
        if excerpt := problems[doc_id].excerpt:
            graded = excerpt.graded(score)
            yield doc_id, score, _without_text(graded) if withheld else graded


def _without_text(excerpt: Excerpt) -> Excerpt:
    samples = [each._replace(answer="", trace="", extracted=_letter(each.extracted)) for each in excerpt.samples]
    return Excerpt("", "", _letter(excerpt.key) or "", samples)


def _letter(text: str | None) -> str | None:
    """A choice's letter gives nothing away."""
    return text if text and re.fullmatch(r"\(?[A-Z]\)?", text) else None
