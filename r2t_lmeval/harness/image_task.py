"""MATH-Vision: an image with each problem, and accuracy by subject and level."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from PIL.Image import Image

from r2t_lmeval.harness.answers import Generation
from r2t_lmeval.harness.task import Doc, R2TTask
from r2t_lmeval.method.prompt import IMAGE_PLACEHOLDER


class MathVisionTask(R2TTask):
    def download(self, *_: object, **__: object) -> None:
        super().download()
        # Out of the problems, which lm-eval hashes and logs as text.
        self._images = {problem["id"]: problem.pop("image") for problem in self.dataset["test"]}
        self._groups: list[str] = []

    def doc_to_text(self, doc: Doc, doc_to_text: object = None) -> str:
        return f"{IMAGE_PLACEHOLDER}{doc['prompt']}"

    def doc_to_image(self, doc: Doc, doc_to_image: object = None) -> list[Image]:
        return [self._images[doc["id"]]]

    def build_all_requests(self, **options: object) -> None:
        super().build_all_requests(**options)
        # Every process must report the same metrics, whichever problems are its share.
        evaluated = self.doc_iterator(limit=options.get("limit"), samples=options.get("samples"))
        self._groups = sorted({group for _, doc in evaluated for group in _groups_of(doc)})

    def more_metrics(self, doc: Doc, generations: list[Generation]) -> dict[str, Any]:
        accuracy = fmean(generation["acc"] for generation in generations)
        return dict.fromkeys(self._groups) | dict.fromkeys(_groups_of(doc), accuracy)

    def aggregation(self) -> dict[str, object]:
        return super().aggregation() | dict.fromkeys(self._groups, _mean_within_group)

    def higher_is_better(self) -> dict[str, bool]:
        return super().higher_is_better() | dict.fromkeys(self._groups, True)


def _groups_of(doc: Doc) -> list[str]:
    return ["acc_" + "_".join(doc["subject"].replace("-", " ").split()), f"acc_level_{doc['level']}"]


def _mean_within_group(scores: Sequence[float | None]) -> float:
    return fmean(score for score in scores if score is not None)
