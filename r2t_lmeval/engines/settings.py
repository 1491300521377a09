"""The generation settings in force: the request's, then the checkpoint's, and no hidden ones."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from r2t_lmeval.errors import R2TError, check_choice

if TYPE_CHECKING:  # Too heavy for the commands that only read results.
    from transformers import GenerationConfig

MAX_TRACE_TOKENS = 32768
# At which each sample is graded again, as if it had been cut off there: 8, 12, 16, 24 and so on.
CURVE_BUDGETS = tuple(factor << power for power in range(2, 17) for factor in (2, 3))
BUDGET_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # lm-eval's precedence.
# A checkpoint's own budget and decoding mode never apply, and the rest of these do not choose tokens.
NOT_INHERITED = {
    "max_length",
    "max_new_tokens",
    "do_sample",
    "num_return_sequences",
    "transformers_version",
    "use_cache",
    "bos_token_id",
    "pad_token_id",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
}
NEUTRAL = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1,
    "length_penalty": 1,
    "typical_p": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "use_cache": True,
    "early_stopping": False,
}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    budget: int
    stop_strings: tuple[str, ...]
    end_tokens: tuple[int, ...]
    extras: dict[str, object]
    trace_budget: int | None = None  # If there is one, `budget` bounds the answer alone.

    @property
    def total_budget(self) -> int:
        return self.budget + (self.trace_budget or 0)

    def record(self) -> dict[str, object]:
        sampling = {} if self.sampling.greedy else asdict(self.sampling)
        stops = {"max_gen_toks": self.budget, "until": list(self.stop_strings)}
        if self.trace_budget:
            stops["max_trace_toks"] = self.trace_budget
        return {"do_sample": not self.sampling.greedy, **sampling, **stops, **self.extras}


def resolve_settings(arguments: Mapping[str, object], checkpoint: GenerationConfig, default_budget: int) -> Settings:
    """Combine lm-eval's generation `arguments` with the `checkpoint`'s generation config."""
    asked = {name: value for name, value in arguments.items() if value is not None}
    known = sorted({"until", *BUDGET_NAMES, *(name for name in vars(type(checkpoint)()) if name[0] != "_")})
    for name in asked:
        check_choice("generation argument", name, known)
    if "max_length" in asked:
        raise R2TError("max_length is not a generation argument here. Use max_gen_toks, which counts new tokens.")
    if asked.get("num_return_sequences", 1) != 1:
        raise R2TError("""num_return_sequences must be 1. For several samples use --metadata '{"repeats": K}'.""")
    inherited = {name: getattr(checkpoint, name, None) for name in known if name not in NOT_INHERITED}
    values = {name: value for name, value in inherited.items() if value is not None} | asked

    budgets = [_number(values, name, 0, 1, math.inf) for name in BUDGET_NAMES if name in values]
    sampling = Sampling(
        temperature=float(_number(values, "temperature", 1, 0, math.inf)),
        top_k=max(int(_number(values, "top_k", 0, -1, math.inf)), 0),
        top_p=max(float(_number(values, "top_p", 1, 0, 1)), 1e-9),  # The likeliest token always stays.
        min_p=float(_number(values, "min_p", 0, 0, 1)),
    )
    do_sample = values.pop("do_sample", bool(asked.get("temperature")))
    if do_sample not in (True, False):
        raise R2TError(f"do_sample must be true or false, not {do_sample!r}.")
    stop_strings = [*_as_list(values.pop("until", [])), *_as_list(values.pop("stop_strings", []))]
    end_tokens = _as_list(values.pop("eos_token_id", []))
    return Settings(
        sampling if do_sample and not sampling.greedy else Sampling(),
        int(budgets[0]) if budgets else default_budget,
        tuple(str(text) for text in stop_strings if text != ""),
        tuple(end_tokens),
        {name: value for name, value in values.items() if value != NEUTRAL.get(name)},
    )


def is_greedy(arguments: Mapping[str, object]) -> bool:
    """Whether these generation arguments rule out two different samples, whatever they are combined with."""
    return 0 in (arguments.get("do_sample"), arguments.get("temperature")) or arguments.get("top_k") == 1


def budget_in(arguments: Mapping[str, object]) -> object:
    """The budget that a user typed, under any of its names, or None."""
    budgets = {name: arguments[name] for name in BUDGET_NAMES if arguments.get(name) is not None}
    if len(set(map(str, budgets.values()))) > 1:
        raise R2TError(f"--gen_kwargs gives different budgets: {budgets}. Keep one of them.")
    return next(iter(budgets.values()), None)


def _number(values: dict[str, object], name: str, default: float, lowest: float, highest: float) -> float:
    value = values.pop(name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest:
        limit = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise R2TError(f"The generation argument {name} must be a number {limit}, not {value!r}.")
    return value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
