"""Whatever, besides the treatment, differs between two runs and could explain a difference in score."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from r2t_lmeval.analysis.runs import Json, Run, TaskRun, is_on, without_addresses
from r2t_lmeval.analysis.samples import Arm
from r2t_lmeval.engines.delimiters import FAMILIES
from r2t_lmeval.engines.settings import BUDGET_NAMES

# What `--treatment` can name, and what is said when it differs.
SUMMARIES = {
    "model": "models differ",
    "dtype": "dtypes differ",
    "quantisation": "quantisation differs",
    "mode": "modes differ",
    "prompts": "prompts differ",
    "grading": "grading differs",
    "sampling": "sampling differs",
    "backend": "back ends differ",
    "budget": "budgets differ",
    "context_length": "context lengths differ",
    **{name: f"{name} differs" for name in ("think_open", "think_close", "chat_date")},
}
# The record's setup fields that matter only through the mode, the prompts or the like. Any other must simply agree.
COMPARED_APART = {"backend", "arithmetic", "mode", "mode_asked", "enable_thinking"}
COMPARED_APART |= {"chat_template_applied", "context_length", "sampling"}
QUANTISATION_ARGS = ["quantize", "quantization", "quantization_config", "load_in_4bit", "load_in_8bit"]
QUANTISATION_ARGS += ["autogptq", "gptqmodel", "gguf_file", "mixed_precision_dtype"]
ANSWER_BUDGET, TRACE_BUDGET = "max_gen_toks", "max_trace_toks"
DEFAULT_BUDGET = 256
HIDDEN_TOP_K = 50
NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class Confound:
    kind: str
    summary: str  # Short enough for a table's cell.
    detail: str


def find_confounds(baseline: Arm, treated: Arm) -> list[Confound]:
    first, second = baseline.task, treated.task
    assert first is not None
    assert second is not None
    found = model_changes(first.run, second.run) + _precision(first.run, second.run)
    found += _prompts(first, second, baseline.listings, treated.listings)
    found += _grading(first, second, baseline.listings, treated.listings, baseline.metric)
    budget = 0
    if first.generative and second.generative:
        found += _setup(first.run, second.run)
        ours = _settings(first, second) | {"samples per problem": baseline.counts["samples"]}
        theirs = _settings(second, first) | {"samples per problem": treated.counts["samples"]}
        budgets = [{name: each.pop(name, None) for name in (ANSWER_BUDGET, TRACE_BUDGET)} for each in (ours, theirs)]
        cure = f"Give both runs the same --gen_kwargs {ANSWER_BUDGET}=N, which bounds trace and answer together."
        found += _unequal("budget", budgets[0], budgets[1], cure) + _unequal("sampling", ours, theirs)
        if ours["do_sample"] or theirs["do_sample"]:
            cure = "Their samplers are not the same; use one for both."
            found += _differs("backend", "the back end", first.run.backend, second.run.backend, cure)
        found += [*_stock_traces(first, second, "baseline"), *_stock_traces(second, first, "treated")]
        budget = sum(filter(None, budgets[0].values()))
    runs = first.run, second.run
    lengths = [(run.record and run.record.context_length) or run.results.get("max_length") for run in runs]
    # Characters stand in for the prompt's tokens, which are not logged and are seldom more.
    if any(length and length < budget + baseline.listings["prompt_length"].max() for length in lengths):
        found += _differs("context_length", "the context", lengths[0], lengths[1])
    return found


def _unequal(kind: str, first: Json, second: Json, cure: str = "") -> list[Confound]:
    def shown(value: object) -> str:
        return "not set" if value is None else repr(value) if str(value) != str(value).strip() else str(value)

    details = [
        f"{key} is {shown(first.get(key))} in the baseline and {shown(second.get(key))} in the treated run"
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    summary = SUMMARIES.get(kind, f"{kind} differs")
    return [Confound(kind, summary, f"{'; '.join(details)}. {cure}".strip())] if details else []


def _differs(kind: str, name: str, first: object, second: object, cure: str = "") -> list[Confound]:
    """Compare one setting, unless either run does not record it."""
    return [] if first is None or second is None else _unequal(kind, {name: first}, {name: second}, cure)


def model_changes(first: Run, second: Run) -> list[Confound]:
    """Empty if the runs are of one model, as far as both record it."""

    def traits(run: Run, other: Run) -> Json:
        own, others = run.identity, other.identity
        if not (own["weights"] and others["weights"]):
            places = ("the model", "peft", "delta", "lora_local_path", "subfolder")
            revision = run.config.get("model_revision") or run.model_args.get("revision") or "main"
            commit = run.config["model_sha"] if run.config.get("model_sha") and other.config.get("model_sha") else None
            return {key: _place(key, run, other) for key in places} | {"model_revision": revision, "model_sha": commit}
        return {
            "the weights' digest": own["weights"],
            "the adapters' digest": (own.get("adapters") or None) if "adapters" in others else None,
            "custom code": own.get("custom_code") or None,
            **{key: value for key, value in own.get("config", {}).items() if key in others.get("config", {})},
        }

    return _unequal("model", traits(first, second), traits(second, first))


def _precision(first: Run, second: Run) -> list[Confound]:
    def quantisation(run: Run) -> Json:
        return {key: str(run.model_args[key]) for key in QUANTISATION_ARGS if is_on(run.model_args.get(key))}

    ours, theirs = first.identity["compute_dtype"], second.identity["compute_dtype"]
    found = _differs("dtype", "the dtype computed in", ours, theirs)
    return found + _unequal("quantisation", quantisation(first), quantisation(second))


def _place(key: str, run: Run, other: Run) -> Path | None:
    """A model argument as a real folder if it can be found for both runs, and else as it was typed."""

    def locate(each: Run) -> tuple[Path | None, Path | None]:
        name = each.model if key == "the model" else each.model_args.get(key)
        if not name:
            return None, None
        # lm-eval does not record where it ran. It was most likely somewhere above its output, or here.
        typed = Path(str(name))
        places = (base / typed for base in [*each.path.absolute().parents, Path.cwd()])
        found = (place.resolve() for place in places if typed.is_absolute() or any(place.glob("*config.json")))
        return typed, next(found, None)

    typed, folder = locate(run)
    return folder if folder and locate(other)[1] else typed


def _prompts(first: TaskRun, second: TaskRun, ours: pd.DataFrame, theirs: pd.DataFrame) -> list[Confound]:
    def is_templated(task: TaskRun) -> bool:
        record = task.run.record
        return bool(
            task.run.results.get("chat_template") or (task.generative and record and record.chat_template_applied)
        )

    changed = ours["doc_id"].to_numpy()[ours["prompt_hash"].to_numpy() != theirs["prompt_hash"].to_numpy()]
    if not len(changed):
        return []
    if is_templated(first) != is_templated(second):
        role = "baseline" if is_templated(first) else "treated"
        detail = f"only the {role} run's prompts went through the chat template. Pass --apply_chat_template to both."
        return [Confound("prompts", "chat templating differs", detail)]
    detail = (
        f"on {len(changed)} of {len(ours)} problems, first on doc_id {changed[0]}. Use the same task file, few-shot "
        "examples, system instruction and chat template."
    )
    return [Confound("prompts", SUMMARIES["prompts"], detail)]


def _grading(first: TaskRun, second: TaskRun, ours: pd.DataFrame, theirs: pd.DataFrame, metric: str) -> list[Confound]:
    def parts(task: TaskRun) -> Json:
        recorded = {"grader": task.metadata.get("grader"), "version": task.metadata.get("version")}
        stock = {
            "filter": task.filter_steps(metric.partition(",")[2]),
            "metric": {key: value for key, value in task.metric_entry(metric).items() if key != "higher_is_better"},
            "process_results": task.config.get("process_results"),
        }
        return recorded | ({} if task.graded_by_us else {name: without_addresses(stock[name]) for name in stock})

    others = parts(second)
    changed = [name for name, part in parts(first).items() if part and others.get(name) and part != others[name]]
    # A filter that is a function is recorded by its name alone, but shows by what it makes of the same responses.
    if first.generative and not first.graded_by_us and not second.graded_by_us:
        agree = {name: ours[name].to_numpy() == theirs[name].to_numpy() for name in ("responses_hash", "filtered_hash")}
        changed += ["filter"] if (agree["responses_hash"] & ~agree["filtered_hash"]).any() else []
    detail = (
        f"the task's {' and '.join(dict.fromkeys(changed))} changed between the runs. Repeat the earlier one; "
        "with its --use_cache, that generates nothing."
    )
    return [Confound("grading", SUMMARIES["grading"], detail)] if changed else []


def _setup(first: Run, second: Run) -> list[Confound]:
    thought = any(run.record and run.record.mode != run.record.mode_asked for run in (first, second))
    cause = "The unprimed model wrote traces although thinking was off." if thought else ""
    found = _differs("mode", "mode", first.mode, second.mode, cause)
    if first.record and second.record:
        others = second.record.values("setup")
        for name, value in first.record.values("setup").items():
            found += [] if name in COMPARED_APART else _differs(name, name, value, others.get(name))
    elif not first.record and not second.record:
        name = "think_end_token"
        found += _unequal(name, {name: first.think_end_token}, {name: second.think_end_token})
    return found


def _settings(task: TaskRun, other: TaskRun) -> Json:
    """The generation settings in force. A stock model records none, so its checkpoint's are read from the `other`."""
    settings = _requested(task) | _recorded(task)
    if not task.run.record:
        asked = {*_requested(other), TRACE_BUDGET}
        inherited = {key: value for key, value in _recorded(other).items() if key not in asked}
        if task.run.backend != "hf":  # Only transformers reads the checkpoint's settings.
            inherited = {key: value for key, value in NEUTRAL_SAMPLING.items() if key in inherited}
        elif inherited.get("top_k") == 0:
            inherited["top_k"] = HIDDEN_TOP_K
        settings = inherited | settings
    if settings.get("top_k") == -1:
        settings["top_k"] = 0
    return {key: value for key, value in settings.items() if settings["do_sample"] or key not in NEUTRAL_SAMPLING}


def _requested(task: TaskRun) -> Json:
    """The task's generation arguments, --gen_kwargs included, as lm-eval reads them."""
    settings = dict(task.config.get("generation_kwargs") or {})
    budgets = [budget for name in BUDGET_NAMES if (budget := settings.pop(name, None)) is not None]
    settings[ANSWER_BUDGET] = int(budgets[0]) if budgets else DEFAULT_BUDGET
    until = settings.get("until") or []
    settings["until"] = sorted({until} if isinstance(until, str) else set(until))
    if settings.get("do_sample") is None:
        settings["do_sample"] = float(settings.get("temperature") or 0) > 0
    return settings


def _recorded(task: TaskRun) -> Json:
    """What our models say was in force. Stop strings are left to the request: each model adds its own end token."""
    recorded = task.run.record.sampling.get(task.name, {}) if task.run.record else {}
    return {key: value for key, value in recorded.items() if key != "until"}


def _stock_traces(stock: TaskRun, ours: TaskRun, role: str) -> Iterator[Confound]:
    """Where a stock model's traces were not scored as ours are: removed, and worth nothing if unfinished."""
    run, record, end_token = stock.run, ours.run.record, stock.run.think_end_token
    if run.record or not record or not (stock.shows_delimiters or "reasoning" in (run.mode, record.mode)):
        return

    def confound(summary: str, fault: str) -> Confound:
        cure = f"Run it with --model {ours.run.backend}-r2t and rotation=none."
        return Confound("traces", summary, f"the {role} run used stock {run.model_type}, which {fault}. {cure}")

    closer = str(record.method.get("think_close") or "").strip()
    recognised = [end_token] if end_token else [family.close_marker for family in FAMILIES]
    samples = stock.samples
    # think_end_token removes finished traces. The rest show by an opener, unless the prompt had it or it was dropped.
    hidden = (
        samples["prompt_opens"] | end_token.isdigit() if end_token else samples["prompt_opens"] & ~samples["closed"]
    )
    if closer and closer not in recognised and not str(end_token).isdigit():
        yield confound("think_close differs", f"did not end its traces at {closer}")
    elif not stock.graded_by_us and not end_token:
        yield confound("traces were graded", "leaves its traces in its answers without think_end_token")
    elif (samples["opened"] | hidden).any():
        # Our tasks have seen through think_end_token for as long as runs have recorded their weights.
        if not stock.graded_by_us or (end_token and not run.identity["weights"]):
            yield confound("traces may be unfinished", "grades unfinished thinking as an answer here")
        elif (stock.config.get("generation_kwargs") or {}).get("until"):
            yield confound("traces may be unfinished", "ends a trace at a stop string")
