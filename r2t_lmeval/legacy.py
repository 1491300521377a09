"""Reading what earlier releases stored. Nothing else in the package knows their formats, and nothing writes them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from r2t_lmeval.digest import digest

Json = dict[str, Any]

CACHE_TABLE = "r2t_v1"  # Its prompt embeddings and log-likelihoods have today's keys, and its samples others.
LARGEST_BUDGET = 1 << 17
FORMAT_1_ARGUMENTS = {"rotation", "primer", "layout", "solver", "pairs", "hold_out"}
ADVISED_MAX_MODEL_LEN = 40000  # By the manual of 0.2, whose keys for vllm-r2t hold the value that was given.
FORMAT_1_PRIMERS = ("rotated", "mean", "input", "random")


@dataclass(frozen=True)
class CachedRequest:
    """The parts of a request from which caches of format 1 made its key."""

    context: tuple[str, tuple[int, ...], int]  # The prompt's digest, the suffix and the primer's place in it.
    length: int
    primer_names: Sequence[str | None]  # 0.2 named a primer by its vectors, and 0.1 by its rotation.
    rules: Json
    rest: tuple[Json, int, Json]  # The sampling settings, the seed and the other generation arguments.
    any_budget: bool  # Whether a sample that was made under another budget is of use.


class SampleSearch:
    """Finds samples in a cache of format 1. Their keys are digests that hold the budget, which must thus be guessed."""

    def __init__(self) -> None:
        self._budgets = {1 << power for power in range(5, 18)}
        self._context_lengths: set[int] = set()  # A budget may have been the room that a prompt left.
        self._searched: set[str] = set()

    def find(self, request: CachedRequest, model_keys: Sequence[str], stored: set[str]) -> list[str]:
        """Return the keys among `stored` that hold this request's sample."""
        rules = request.rules
        forms = [(name, model_key) for name in request.primer_names for model_key in model_keys]
        found = [_key_maker(request, *form, own_budgets=True)(rules["budget"]) for form in forms]
        if request.any_budget:
            makers = [_key_maker(request, *form, own_budgets=False) for form in forms]
            kind = digest(rules | {"budget": None}, request.rest[0], request.context[1])
            if kind not in self._searched:  # One request of each kind tries every budget, for all the others.
                self._searched.add(kind)
                used = {budget for make in makers for budget in range(1, LARGEST_BUDGET) if make(budget) in stored}
                self._budgets |= used
                self._context_lengths |= {budget + request.length for budget in used}
            budgets = self._budgets | {length - request.length for length in self._context_lengths}
            budgets |= {rules["budget"], rules["answer_budget"] or 0}
            found += [make(budget) for make in makers for budget in budgets]
        return [key for key in found if key in stored]


def _key_maker(request: CachedRequest, primer: str | None, model: str, *, own_budgets: bool) -> Callable[[int], str]:
    """The key as a function of the budget. It fills in the JSON that `digest` would write, which is far quicker."""
    names = ["end_tokens", "stop_strings", "delimiters", "thinking", "block"]
    if own_budgets and request.rules["trace_budget"]:
        names += ["answer_budget", "trace_budget"]
    rules = {name: request.rules[name] for name in names} | {"budget": -1}
    prompt, suffix, primer_index = request.context
    parts = [digest(prompt, suffix, primer, primer_index), rules, *request.rest]
    head, _, tail = json.dumps(parts, sort_keys=True, default=str).partition('"budget": -1')

    def key(budget: int) -> str:
        inner = sha256(f'{head}"budget": {budget}{tail}'.encode()).hexdigest()
        return sha256(f'["{model}", "completion", "{inner}"]'.encode()).hexdigest()

    return key


def primer_name(treatment: Json, changed: set[str], rotation_digest: Callable[[], str], noise_seed: int) -> str | None:
    """What 0.1 called a primer, if it had it and all the arguments that were `changed` from their defaults.

    The rows that were left out show in the rotation's digest.
    """
    if treatment["primer"] not in FORMAT_1_PRIMERS or changed.intersection(treatment) - FORMAT_1_ARGUMENTS:
        return None
    seed = noise_seed if treatment["primer"] == "random" else None
    return digest(treatment["primer"], rotation_digest(), treatment["solver"], treatment["pairs"], seed)


def provenance_in_format_1(provenance: Json | None) -> Json | None:
    """What a rotation file of format 1 says of the same fit."""
    if provenance is None:
        return None
    weights = provenance["weights"]
    return _without(provenance, "traces") | {
        "weights": {"embeddings": weights["embeddings"]} if "quantised" in weights else weights,
        "sources": [_without(source, "wordings") for source in provenance["sources"]],
        "origins": [_without(origin, "wording") for origin in provenance["origins"]],
    }


def spellings(text: str) -> list[str]:
    """Rows of format 1 have only a digest of their exact text, so these other endings of it are tried too."""
    unmarked = text.rstrip(" \t\r\n.?!")
    return [unmarked, f"{unmarked}.", f"{unmarked}?"]


def _without(fields: Json, name: str) -> Json:
    return {key: value for key, value in fields.items() if key != name}


def upgrade_record(record: Json) -> Json:
    """Up to 0.2, a primed run that thought in Base mode was recorded as Reasoning."""
    asked = record.get("mode_asked", record["mode"])
    return record | {"mode_asked": asked, "mode": asked if record.get("rotation") else record["mode"]}


def upgrade_manifest(fields: Json) -> Json:
    """A study.json of format 1 named a finished cell by its primer and solver, the main solver first."""
    common = {"layout": fields.pop("layout"), "pairs": fields.pop("pairs")}
    main_solver = next((cell["solver"] for cell in fields["cells"] if cell["solver"]), None)
    for cell in fields["cells"]:
        primer, solver = cell.pop("primer"), cell.pop("solver")
        if primer is None:
            cell.update(condition="baseline")
        elif solver:
            name = "R2T" if solver == main_solver else f"R2T ({solver})"
            cell.update(condition=name, arguments={"primer": primer, "solver": solver, **common})
        else:
            cell.update(condition=primer, arguments={"primer": primer, **common}, control=True)
        cell.update(status="finished")
    return fields
