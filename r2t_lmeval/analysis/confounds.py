"""Whatever, besides the treatment, differs between two runs and could explain a difference in score."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from r2t_lmeval.analysis.generation import ANSWER_BUDGET, TRACE_BUDGET, settings_in_force
from r2t_lmeval.analysis.identity import without_addresses
from r2t_lmeval.analysis.run_setup import Setup, is_on
from r2t_lmeval.analysis.runs import Metric, TaskRun
from r2t_lmeval.analysis.samples import LoggedProblem, filter_steps
from r2t_lmeval.engines.delimiters import FAMILIES
from r2t_lmeval.method.spec import MethodSpec

QUANTISATION_ARGS = (
    "quantize",
    "quantization",
    "quantization_config",
    "load_in_4bit",
    "load_in_8bit",
    "autogptq",
    "gptqmodel",
    "gguf_file",
    "mixed_precision_dtype",
)

NamedValues = dict[str, Any]


@dataclass(frozen=True)
class Confound:
    summary: str  # Short enough for a table's cell.
    detail: str


def find_confounds(baseline: TaskRun, treated: TaskRun, metric: Metric) -> list[Confound]:
    found = [*_model(baseline.setup, treated.setup), *_prompts(baseline, treated), *_grading(baseline, treated, metric)]
    if not (baseline.generative and treated.generative):
        return found + _context(baseline, treated, budget=0)
    found += _method(baseline.setup, treated.setup)
    found += _generation(baseline, treated, metric)
    for task, other, role in [(baseline, treated, "baseline"), (treated, baseline, "treated")]:
        if other.setup.r2t and not task.setup.r2t:
            found += _stock_traces(task, other, role)
    return found


def _unequal(
    summary: str, first: NamedValues, second: NamedValues, *, known: bool = False, cure: str = ""
) -> list[Confound]:
    """Compare settings. With `known`, one that either run does not record is passed over."""
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    details = [
        f"{key} is {_shown(one)} in the baseline and {_shown(other)} in the treated run"
        for key, (one, other) in pairs.items()
        if one != other and not (known and None in (one, other))
    ]
    return [Confound(summary, f"{'; '.join(details)}. {cure}".strip())] if details else []


def _shown(value: object) -> str:
    if value is None:
        return "not set"
    text = str(value)
    return text if text == text.strip() else repr(text)


def _model(first: Setup, second: Setup) -> list[Confound]:
    def quantisation(setup: Setup) -> NamedValues:
        return {key: str(setup.model_args[key]) for key in QUANTISATION_ARGS if is_on(setup.model_args.get(key))}

    def dtype(setup: Setup) -> NamedValues:
        return {"dtype": setup.config.get("model_dtype") or None}

    return [
        *_weights(first, second),
        *_unequal("dtypes differ", dtype(first), dtype(second), known=True),
        *_unequal("quantisation differs", quantisation(first), quantisation(second)),
    ]


def _weights(first: Setup, second: Setup) -> list[Confound]:
    summary = "models differ"
    if first.weights and second.weights:
        return _unequal(summary, {"the weights' digest": first.weights}, {"the weights' digest": second.weights})
    found = _unequal(summary, *_places("the model", (first, first.model), (second, second.model)))
    for key in ("peft", "delta", "subfolder"):
        found += _unequal(
            summary, *_places(key, (first, first.model_args.get(key)), (second, second.model_args.get(key)))
        )
    for key in ("model_revision", "model_sha"):
        revisions = ({key: setup.config.get(key) or None} for setup in (first, second))
        found += _unequal(summary, *revisions, known=True)
    return found[:1]


def _places(label: str, *named: tuple[Setup, str | None]) -> list[NamedValues]:
    """Two names as real folders if both can be found, and else as they were typed."""
    folders = [name and setup.locate(str(name)) for setup, name in named]
    typed = [name and Path(str(name)) for _, name in named]
    return [{label: place} for place in (folders if all(folders) else typed)]


def _prompts(baseline: TaskRun, treated: TaskRun) -> Iterator[Confound]:
    changed = [
        doc_id
        for doc_id, problem in baseline.problems.items()
        if problem.identity.prompt != treated.problems[doc_id].identity.prompt
    ]
    if not changed:
        return
    first, second = (
        task.setup.templated or bool(task.generative and task.setup.r2t.get("chat_template_applied"))
        for task in (baseline, treated)
    )
    if first != second:
        yield Confound(
            "chat templating differs",
            f"only the {'baseline' if first else 'treated'} run's prompts went through the chat template. "
            "Pass --apply_chat_template to both.",
        )
    else:
        yield Confound(
            "prompts differ",
            f"on {len(changed)} of {len(baseline.problems)} problems, first on doc_id {changed[0]}. Use the same task "
            "file, few-shot examples, system instruction and chat template.",
        )


def _grading(baseline: TaskRun, treated: TaskRun, metric: Metric) -> Iterator[Confound]:
    def parts(task: TaskRun) -> NamedValues:
        """None for what a run does not record."""
        recorded = {"grader": task.metadata.get("grader"), "version": task.metadata.get("version")}
        if task.graded_by_us:
            return recorded
        options = task.metric_entry(metric).copy()
        options.pop("higher_is_better", None)
        return recorded | {
            "filter": without_addresses(filter_steps(task.config, metric.filter)),
            "metric": without_addresses(options),
            "process_results": without_addresses(task.config.get("process_results")),
        }

    first, second = parts(baseline), parts(treated)
    changed = [name for name, part in first.items() if part and second.get(name) and part != second[name]]
    # A filter that is a function is recorded by its name alone, but shows by what it makes of the same responses.
    others = treated.by_filter[metric.filter]
    filterings = [(each.filtering, others[key].filtering) for key, each in baseline.by_filter[metric.filter].items()]
    if any(one and other and one[0] == other[0] and one != other for one, other in filterings):
        changed.append("filter")
    if changed:
        yield Confound(
            "grading differs",
            f"the task's {' and '.join(dict.fromkeys(changed))} changed between the runs. Repeat the earlier one; "
            "with its --use_cache, that generates nothing.",
        )


def _method(first: Setup, second: Setup) -> list[Confound]:
    found = _unequal("modes differ", {"mode": first.mode}, {"mode": second.mode}, known=True)
    for name in MethodSpec.shared_fields():
        # The mode is what enable_thinking came to. A run made before a field existed does not record it.
        if name != "enable_thinking" and name in first.r2t and name in second.r2t:
            found += _unequal(f"{name} differs", {name: first.r2t[name]}, {name: second.r2t[name]})
    if not first.r2t and not second.r2t:
        name = "think_end_token"
        found += _unequal(f"{name} differs", {name: first.think_end_token}, {name: second.think_end_token})
    return found


def _generation(baseline: TaskRun, treated: TaskRun, metric: Metric) -> list[Confound]:
    first, second = settings_in_force(baseline, treated, metric), settings_in_force(treated, baseline, metric)
    first_budgets = {name: first.pop(name, None) for name in (ANSWER_BUDGET, TRACE_BUDGET)}
    second_budgets = {name: second.pop(name, None) for name in (ANSWER_BUDGET, TRACE_BUDGET)}
    cure = f"Give both runs the same --gen_kwargs {ANSWER_BUDGET}=N, which bounds the trace and the answer together."
    found = _unequal("budgets differ", first_budgets, second_budgets, cure=cure)
    found += _unequal("sampling differs", first, second)
    if first["do_sample"] or second["do_sample"]:
        backends = {"the back end": baseline.setup.backend}, {"the back end": treated.setup.backend}
        found += _unequal("back ends differ", *backends, cure="Their samplers are not the same; use one for both.")
    return found + _context(baseline, treated, budget=sum(filter(None, first_budgets.values())))


def _context(baseline: TaskRun, treated: TaskRun, budget: int) -> list[Confound]:
    first, second = baseline.setup.context_length, treated.setup.context_length
    # Characters stand in for the prompt's tokens, which are not logged and are seldom more.
    needed = budget + max(problem.prompt_length for problem in baseline.problems.values())
    if first and second and min(first, second) < needed:
        return _unequal("context lengths differ", {"the context": first}, {"the context": second})
    return []


def _stock_traces(stock: TaskRun, ours: TaskRun, role: str) -> Iterator[Confound]:
    """Where a stock model's traces were not scored as ours are: removed, and worth nothing if unfinished."""
    setup, end_token = stock.setup, stock.setup.think_end_token
    if not stock.shows_delimiters and "reasoning" not in (setup.mode, ours.setup.mode):
        return

    def confound(summary: str, fault: str) -> Confound:
        cure = f"Run it with --model {ours.setup.backend}-r2t and rotation=none."
        return Confound(summary, f"the {role} run used stock {setup.model_type}, which {fault}. {cure}")

    closer = str(ours.setup.r2t.get("think_close") or "").strip()
    recognised = [end_token] if end_token else [family.close_marker for family in FAMILIES]
    # Our tasks have seen through think_end_token for as long as runs have recorded their weights.
    zeroes_unfinished = stock.graded_by_us and (setup.weights or not end_token)
    if closer and closer not in recognised and not str(end_token).isdigit():
        yield confound("think_close differs", f"did not end its traces at {closer}")
    elif not stock.graded_by_us and not end_token:
        yield confound("traces were graded", "leaves its traces in its answers without think_end_token")
    elif any(_may_be_unfinished(problem, end_token) for problem in stock.problems.values()):
        if not zeroes_unfinished:
            yield confound("traces may be unfinished", "grades unfinished thinking as an answer here")
        elif (stock.config.get("generation_kwargs") or {}).get("until"):
            yield confound("traces may be unfinished", "ends a trace at a stop string")


def _may_be_unfinished(problem: LoggedProblem, end_token: str | None) -> bool:
    markers = problem.markers
    if markers.opened:
        return True
    if end_token:
        # Finished traces are gone. The rest show by their opener, unless the prompt had it or decoding dropped it.
        return markers.prompt_ends_open or end_token.isdigit()
    return markers.prompt_ends_open and markers.closed < problem.samples
