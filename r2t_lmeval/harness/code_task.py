"""BigCodeBench: answers are programs, judged together by the sandboxed executor."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from r2t_lmeval.digest import digest
from r2t_lmeval.files import write_atomically
from r2t_lmeval.harness import patches
from r2t_lmeval.harness.answers import BENCHMARK_FIELD, Generation
from r2t_lmeval.harness.task import Doc, R2TTask
from r2t_lmeval.scoring import executor


class BigCodeBenchTask(R2TTask):
    def __init__(self, config: dict[str, object]) -> None:
        super().__init__(config | {"unsafe_code": True})
        self._verdicts: dict[tuple[str, str], executor.Verdict] = {}

    def check_runnable(self) -> None:
        super().check_runnable()
        if not self.only_predicts:
            executor.check_ready()

    def apply_filters(self) -> None:
        super().apply_filters()
        if not self.only_predicts:
            self._execute((each.doc, answer) for each in self.instances for answer in each.filtered_resps["none"])

    def judge(self, doc: Doc, answer: str) -> Generation:
        self._execute([(doc, answer)])
        verdict = self._verdicts[doc["id"], answer]
        return {"acc": int(verdict.passed), "extracted": verdict.solution, "verdict": asdict(verdict)}

    def more_metrics(self, doc: Doc, generations: list[Generation]) -> dict[str, Any]:
        faulty = any(generation["verdict"]["environment_fault"] for generation in generations)
        return {"environment_faults": int(faulty), "environment_fault_ids": doc["task_id"] if faulty else ""}

    def scoring_identity(self) -> str:
        return digest(super().scoring_identity(), executor.environment_identity())

    def aggregation(self) -> dict[str, object]:
        return super().aggregation() | {"environment_faults": sum, "environment_fault_ids": _list_ids}

    def _execute(self, submissions: Iterable[tuple[Doc, str]]) -> None:
        new = [(doc, str(answer)) for doc, answer in submissions if (doc["id"], answer) not in self._verdicts]
        for (doc, answer), verdict in zip(new, executor.score(new) if new else [], strict=True):
            self._verdicts[doc["id"], answer] = verdict


def _list_ids(task_ids: Sequence[str]) -> str:
    return " ".join(sorted(filter(None, task_ids), key=lambda task_id: (len(task_id), task_id))) or "none"


def _save_for_official_tool(samples_file: Path, samples: list[dict[str, Any]]) -> None:
    judged = [
        (sample["doc"]["task_id"], executor.Verdict(**generation["verdict"]))
        for sample in sorted(samples, key=lambda sample: sample["doc_id"])
        if sample["doc"].get(BENCHMARK_FIELD) == "bigcodebench"
        for generation in sample.get("generations", [])
    ]
    if judged:
        content = executor.official_samples([task_id for task_id, _ in judged], [verdict for _, verdict in judged])
        write_atomically(samples_file.with_name(samples_file.name.replace("samples_", "official_", 1)), content)


patches.samples_actions.append(_save_for_official_tool)
