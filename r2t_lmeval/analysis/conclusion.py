"""What the cells of a report show: every contrast, and the plain sentences that open the report."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from r2t_lmeval.analysis.compare import BETTER, NOT_BASE, STATUS_TEXT, UNCLEAR, WORSE, Contrast, Pair, judge
from r2t_lmeval.analysis.confounds import SUMMARIES, Confound
from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.analysis.samples import Arm, Study
from r2t_lmeval.analysis.statistics import ALPHA
from r2t_lmeval.analysis.tables import counted, listed, number, p_value, whole
from r2t_lmeval.engines.settings import BUDGET_NAMES
from r2t_lmeval.method.spec import MODES

VERBS = {BETTER: "helped", WORSE: "did harm", UNCLEAR: "made no clear difference"}
MARGIN_VERBS = {BETTER: "beat", WORSE: "lost to", UNCLEAR: "could not be told from"}
TESTS_OF_THE_ROTATION = ("mean", "shuffled")  # They keep all of the primer but the rotation's fit to the problem.
MOST_NAMED = 3  # The tables have the rest.
# The two modes of a study may have their own checkpoints, prompts and settings.
BETWEEN_MODES = SUMMARIES.keys() - {"dtype", "quantisation", "backend", "grading"}
THOUGHT = Confound("mode", NOT_BASE, "the unprimed model wrote traces with thinking off, so this is not Base mode.")


@dataclass(frozen=True)
class Findings:
    arms: list[Arm]
    # By table. Each is one family for Holm's correction, so that adding a condition does not weaken the main verdicts.
    families: dict[str, list[Contrast]]

    @classmethod
    def of(cls, arms: list[Arm]) -> Findings:
        cells = {(arm.study, *arm.cell.key): arm for arm in arms}

        def beside(arm: Arm, condition: str, modes: Iterable[str]) -> Arm | None:
            return next(filter(None, (cells.get((arm.study, arm.cell.task, mode, condition)) for mode in modes)), None)

        pairs: dict[str, list[Pair]] = {"differences": [], "controls": [], "conditions": [], "headline": []}
        for arm in arms:
            mode, condition = arm.cell.mode, arm.cell.condition
            if condition != BASELINE and (baseline := beside(arm, BASELINE, [mode, *MODES])):
                pairs["differences" if condition == R2T else "conditions"].append(_pair(baseline, arm))
            # Where R2T derailed, a row for the control would seem to say that the control had.
            if arm.cell.control and (rotated := beside(arm, R2T, [mode])) and rotated.status != "derailed":
                pairs["controls"].append(_pair(arm, rotated))
            if (mode, condition) == ("base", R2T) and (reasoning := beside(arm, BASELINE, ["reasoning"])):
                pairs["headline"].append(_pair(reasoning, arm, BETWEEN_MODES))
        families = {name: judge(Contrast([pair]) for pair in each) for name, each in pairs.items()}
        families |= {"pooled" if name == "differences" else f"pooled-{name}": pool(pairs[name]) for name in pairs}
        several = len({arm.study for arm in arms}) > 1
        families["pooled-studies"] = pool(pairs["differences"] if several else [], lambda arm: [arm.study.label])
        families["groups"] = pool(pairs["differences"] + pairs["conditions"], _groups, is_group=True)
        return cls(arms, families)

    @cached_property
    def studies(self) -> list[Study]:
        return list(dict.fromkeys(arm.study for arm in self.arms))

    @cached_property
    def modes(self) -> list[str]:
        return sorted({arm.cell.mode for arm in self.arms})

    def study_label(self, study: Study) -> dict[str, str]:
        """Tables name the study only where there are several."""
        return {"Study": study.label} if len(self.studies) > 1 else {}

    def labels(self, arm: Arm) -> dict[str, str]:
        return {"Task": arm.cell.task} | self.study_label(arm.study)


def _pair(baseline: Arm, treated: Arm, intended: Iterable[str] = ()) -> Pair:
    """What either condition sets for itself is intended."""
    kinds = set(intended)
    for arguments in (baseline.arguments, treated.arguments):
        kinds |= {"prompts"} if "system_instruction" in arguments else set()
        kinds |= {"budget" if name in BUDGET_NAMES else "sampling" for name in arguments.get("gen_kwargs", ())}
    # A system instruction can make a model think, and that is then its effect.
    pair = Pair(baseline, treated, kinds | ({"mode"} if baseline.cell.mode == treated.cell.mode else set()))
    if baseline.ran_as_reasoning:
        pair.confounds.append(THOUGHT)
        pair.intended = [each for each in pair.intended if each.kind != "mode"]
    return pair


def _groups(arm: Arm) -> list[str]:
    return [name for name, tasks in arm.study.groups.items() if arm.cell.task in tasks]


def pool(
    pairs: Iterable[Pair], parts: Callable[[Arm], list[str]] = lambda arm: [""], *, is_group: bool = False
) -> list[Contrast]:
    """Pool the pairs that set the same two treatments against each other, within each of their `parts`."""
    pools: dict[tuple[str, str, str], list[Pair]] = {}
    for pair in sorted(pairs, key=lambda pair: pair.treated.cell.mode):
        for part in parts(pair.treated):
            pools.setdefault((part, pair.treated.name, pair.baseline.name), []).append(pair)
    return judge(Contrast(each, pooled=True, part=key[0], is_group=is_group) for key, each in pools.items())


def conclude(findings: Findings) -> list[str]:
    """A paragraph for each mode, between any remarks on the whole."""
    arms, families = findings.arms, findings.families
    paragraphs = []
    if pending := sum(arm.status == "pending" for arm in arms):
        paragraphs.append(f"This report is provisional: {pending} of {counted(len(arms), 'cell')} are not finished.")
    for mode in findings.modes:
        mains = [each for each in families["pooled"] if each.treated.cell.mode == mode]
        others = [each for each in families["pooled-conditions"] if each.treated.cell.mode == mode]
        opening = f"In {mode.capitalize()} mode,"
        texts = [" ".join([opening, *_on_r2t(main, findings)]) for main in mains]
        texts = texts or [f"{opening} R2T was not run beside a baseline."]
        paragraphs += [*texts[:-1], " ".join([texts[-1], *_on_other_conditions(others, is_all=not mains)])]
    for headline in (each for each in families["pooled-headline"] if each.verdict):
        reasoning, primed = (whole(side.get("tokens")) for side in headline.means)
        paragraphs.append(
            f"{headline.treated.name} {MARGIN_VERBS[headline.outcome]} Reasoning ({_points(headline)} points), with "
            f"{primed} tokens per sample against {reasoning}."
        )
    own_rows = (arm for arm in arms if arm.cell.condition == R2T and arm.arguments["hold_out"] == "problem")
    if studies := dict.fromkeys(arm.study.label for arm in own_rows):
        paragraphs.append(
            f"In {listed(studies)}, only each problem's own row was left out of its rotation (hold_out=problem). "
            "The paper leaves out the whole benchmark."
        )
    return paragraphs


def _on_r2t(main: Contrast, findings: Findings) -> Iterator[str]:
    name, effect = main.treated.label, main.effect
    if effect is None:
        derailed = f"{name} derailed the model when it was probed, so it was left out and has no score."
        is_derailed = main.outcome == STATUS_TEXT["derailed"]
        yield derailed if is_derailed else f"there is no pooled verdict on {name} ({main.outcome})."
        return
    scope = [counted(len({task for task, *_ in main.units}), "task")]
    scope += [counted(len(set(main.models.values())), "model")] if len(findings.studies) > 1 else []
    low, high = (number(end, sign="+") for end in (effect.delta.low, effect.delta.high))
    p = f"p = {p_value(effect.p)}".replace("= <", "< ")
    yield (
        f"{name} {VERBS[main.outcome]}: {_points(main)} points (95% interval {low} to {high}, {p}), "
        f"over {listed(scope)} ({counted(effect.n, 'problem')})."
    )
    if effect.p > ALPHA and effect.detectable is None:
        yield "A study this small could detect nothing."
    elif effect.p > ALPHA:
        yield f"A study of this size would probably miss an effect below {number(effect.detectable)} points."
    yield from main.remarks()
    for reason, pairs in main.left_out.items():
        if reason != STATUS_TEXT["pending"]:
            names = (" of ".join(findings.labels(pair.treated).values()) for pair in pairs)
            yield f"That is without {listed(names, MOST_NAMED)} ({reason})."
    probes = [probe for pair in main.used if (probe := pair.treated.probe)]
    if harm := [probe for probe in probes if probe.derailed or probe.disturbed]:
        verb = "derails" if any(probe.derailed for probe in harm) else "disturbs"
        yield f"The probe had found that R2T {verb} the model."
    margins = findings.families["pooled-controls"]
    yield from _on_controls(main, [each for each in margins if each.treated.name == main.treated.name])


def _on_controls(main: Contrast, margins: Sequence[Contrast]) -> Iterator[str]:
    tested = [each for each in margins if each.verdict]
    if not tested:
        yield f"There is no {'finished ' if margins else ''}control to tell the rotation from any other vector."
        return
    groups = _by_verdict(tested, lambda each: each.baseline.label)
    clauses = (f"{MARGIN_VERBS[verdict]} {names}" for verdict, names in groups.items())
    yield f"Against the controls, R2T {'; '.join(clauses)}."
    if main.verdict != BETTER:
        return
    runs = {pair.treated for pair in main.used}
    whole_ones = [each.baseline for each in tested if runs <= {pair.treated for pair in each.used}]
    # A control speaks for the vector only if it differs from R2T in nothing else.
    primers = {arm.changes.get("primer") for arm in whole_ones if _around_vector(arm) == _around_vector(main.treated)}
    confounded = [pair for each in margins for pair in each.pairs if pair.confounds and pair.treated in runs]
    if any(each.verdict != BETTER for each in tested):
        yield "So the gain cannot be credited to the rotation."
    elif confounded:
        names = listed(dict.fromkeys(f"{pair.baseline.label} ({pair.obstacle})" for pair in confounded), MOST_NAMED)
        yield f"R2T could not be compared with {names}, so the gain cannot yet be credited to the rotation."
    elif any(STATUS_TEXT["pending"] in each.left_out for each in margins):
        yield "Until the controls are finished, the gain cannot be credited to the rotation."
    elif primers & set(TESTS_OF_THE_ROTATION):
        yield "So the gain comes from the rotation, and not from just any vector."
    elif len(whole_ones) < len(tested):
        yield "Not every control ran on every task and model, so the gain cannot yet be credited to the rotation."
    elif primers - {"empty", None}:
        yield "So not just any vector will do. The mean control would tell whether the rotation itself matters."
    else:
        yield "No control changed the vector alone, so any vector might do as well."


def _around_vector(arm: Arm) -> dict[str, object]:
    return {name: value for name, value in arm.changes.items() if name not in ("primer", "solver", "traces")}


def _on_other_conditions(others: Sequence[Contrast], *, is_all: bool) -> Iterator[str]:
    """Controls that changed nothing are left to the tables, unless there is nothing else."""
    notable = [
        each for each in others if each.verdict and (is_all or each.verdict != UNCLEAR or not each.treated.cell.control)
    ]
    if groups := _by_verdict(notable, lambda each: each.treated.label):
        yield f"Against the baseline, {'; '.join(f'{names} {VERBS[verdict]}' for verdict, names in groups.items())}."
    if is_all and len(others) == 1:
        yield from others[0].remarks()
    if derailed := [each.treated.label for each in others if STATUS_TEXT["derailed"] in each.left_out]:
        yield f"Left out where the probe found the model derailed: {listed(derailed, MOST_NAMED)}."


def _by_verdict(contrasts: Sequence[Contrast], name: Callable[[Contrast], str]) -> dict[str, str]:
    named = {
        verdict: [f"{name(each)} ({_points(each)})" for each in contrasts if each.verdict == verdict]
        for verdict in VERBS
    }
    return {verdict: listed(names, MOST_NAMED) for verdict, names in named.items() if names}


def _points(contrast: Contrast) -> str:
    return number(contrast.effect.delta.mean if contrast.effect else None, sign="+")
