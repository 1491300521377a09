"""The plain sentences that open a report: did it help, by how much, and was it the rotation or just any vector?"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from r2t_lmeval.analysis.contrast import BETTER, UNCLEAR, WORSE
from r2t_lmeval.analysis.findings import Findings
from r2t_lmeval.analysis.pooled import Pooled, PooledFindings
from r2t_lmeval.analysis.statistics import ALPHA, Effect
from r2t_lmeval.analysis.studies import STATUS_TEXT, main_arguments
from r2t_lmeval.analysis.wording import counted, listed, number, p_value

VERBS = {BETTER: "helped", WORSE: "did harm", UNCLEAR: "made no clear difference"}
MARGIN_VERBS = {BETTER: "beat", WORSE: "lost to", UNCLEAR: "could not be told from"}
# These controls keep all of the primer but the rotation's fit to the problem.
TESTS_OF_THE_ROTATION = {"mean", "shuffled"}


def conclude(findings: Findings, pooled: PooledFindings) -> list[str]:
    """A paragraph for each mode, between any remarks on the whole."""
    paragraphs = list(_progress(findings))
    for mode in findings.modes:
        main = next((each for each in pooled.main if each.mode == mode), None)
        others = [each for each in pooled.others if each.mode == mode]
        sentences = [f"In {mode.capitalize()} mode, {_outcome(main, findings)}"]
        if main:
            sentences += _qualifications(main, findings)
        if main and main.effect:
            sentences += _against_controls(main, [each for each in pooled.margins if each.mode == mode])
        paragraphs.append(" ".join([*sentences, *_other_conditions(others)]))
    return [*paragraphs, *_hold_out(findings)]


def _progress(findings: Findings) -> Iterator[str]:
    if pending := sum(result.status == "pending" for result in findings.results):
        yield f"This report is provisional: {pending} of {counted(len(findings.results), 'cell')} are not finished."


def _outcome(main: Pooled | None, findings: Findings) -> str:
    if main is None:
        return "R2T was not run beside a baseline."
    if main.outcome == STATUS_TEXT["derailed"]:
        return "R2T derailed the model when it was probed, so it was left out and has no score."
    if main.effect is None:
        return f"there is no pooled verdict on R2T ({main.outcome})."
    effect, used = main.effect, main.used
    scope = [counted(len({row.subject.cell.task for row in used}), "task")]
    if len(findings.studies) > 1:
        scope.append(counted(len({row.subject.study.manifest.models[row.subject.cell.mode] for row in used}), "model"))
    p = f"p = {p_value(effect.p)}".replace("= <", "< ")
    return (
        f"R2T {VERBS[main.outcome]}: {_points(effect.delta.mean)} points (95% interval {_points(effect.delta.low)} to "
        f"{_points(effect.delta.high)}, {p}), over {listed(scope)} ({counted(effect.n, 'problem')})."
    )


def _qualifications(main: Pooled, findings: Findings) -> Iterator[str]:
    if main.effect is None:
        return
    if main.outcome == UNCLEAR:
        yield _why_unclear(main.effect)
    for reason, rows in main.left_out.items():
        if reason != STATUS_TEXT["pending"]:
            names = (" of ".join(findings.row_labels(row.subject)) for row in rows)
            yield f"That is without {listed(names)} ({reason})."
    if any(row.subject.probe and row.subject.probe.derailed for row in main.used):
        yield "The probe had found that R2T derails the model."
    if stopped := [row.contrast for row in main.used if row.contrast and row.contrast.stopped_thinking]:
        before = fmean(contrast.baseline.traced or 0 for contrast in stopped)
        after = fmean(contrast.treated.traced or 0 for contrast in stopped)
        where = "" if len(stopped) == len(main.used) else f" in {len(stopped)} of {len(main.used)} runs"
        yield (
            f"The model largely stopped thinking{where}: {after:.0%} of the primed samples wrote a trace, against "
            f"{before:.0%} without the primer. That is not reasoning with R2T."
        )


def _why_unclear(effect: Effect) -> str:
    if effect.p <= ALPHA:
        return "That would be significant alone, but is not once both modes are allowed for."
    if effect.detectable is None:
        return "A study this small could detect nothing."
    return f"A study of this size would probably miss an effect below {number(effect.detectable, True)} points."


def _against_controls(main: Pooled, margins: Sequence[Pooled]) -> Iterator[str]:
    tested = [each for each in margins if each.effect]
    helped = main.outcome == BETTER
    if not tested:
        yield "There is no control to tell the rotation from any other vector."
        return
    clauses = (f"{MARGIN_VERBS[outcome]} {_named(group)}" for outcome, group in _by_outcome(tested).items())
    yield f"Against the controls, R2T {', and '.join(clauses)}."
    primers = {row.subject.arguments.get("primer") for each in tested for row in each.used}
    if any(each.outcome != BETTER for each in tested):
        if helped:
            yield "So the gain cannot be credited to the rotation."
    elif helped and primers & TESTS_OF_THE_ROTATION:
        yield "So the gain comes from the rotation, and not from just any vector."
    elif helped and primers != {"empty"}:
        yield "So not just any vector will do. The mean control would tell whether the rotation itself matters."
    elif helped:
        yield "No control had a vector, so any vector might do as well."


def _other_conditions(others: Sequence[Pooled]) -> Iterator[str]:
    """Controls that changed nothing are left to the tables."""
    tested = [each for each in others if each.effect]
    notable = [each for each in tested if each.outcome != UNCLEAR or not each.rows[0].subject.cell.control]
    if notable:
        clauses = (f"{_named(group)} {VERBS[outcome]}" for outcome, group in _by_outcome(notable).items())
        yield f"Against no primer, {'; '.join(clauses)}."
    if derailed := [each.condition for each in others if STATUS_TEXT["derailed"] in each.left_out]:
        yield f"Left out where the probe found the model derailed: {listed(derailed)}."


def _hold_out(findings: Findings) -> Iterator[str]:
    main = {study.label: main_arguments(findings.results, study) for study in findings.studies}
    if studies := [label for label, arguments in main.items() if arguments["hold_out"] == "problem"]:
        yield (
            f"In {listed(studies)}, only each problem's own row was left out of its rotation (hold_out=problem). "
            "The paper leaves out the whole benchmark."
        )


def _by_outcome(pooled: Sequence[Pooled]) -> dict[str, list[Pooled]]:
    groups = {outcome: [each for each in pooled if each.outcome == outcome] for outcome in VERBS}
    return {outcome: group for outcome, group in groups.items() if group}


def _named(pooled: Sequence[Pooled]) -> str:
    return listed(f"{each.condition} ({_points(each.effect.delta.mean)})" for each in pooled if each.effect)


def _points(fraction: float) -> str:
    return number(fraction, is_fraction=True, sign="+")
