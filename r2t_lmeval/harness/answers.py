"""Which part of a response is graded, and what is logged about it."""

from dataclasses import replace
from itertools import takewhile
from typing import Any, TypedDict

from lm_eval.api.model import LM

from r2t_lmeval.engines.delimiters import FAMILIES, GEMMA_CHANNEL, MISTRAL_TAGS, Delimiters, opened_by
from r2t_lmeval.engines.protocol import Completion, Request
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.engines.settings import CURVE_BUDGETS
from r2t_lmeval.errors import R2TError

BENCHMARK_FIELD = "r2t_benchmark"  # In each document of our tasks.
USE_OURS = "Run it with --model hf-r2t and rotation=none"
HIDDEN_BY_END_TOKEN = (
    "think_end_token hides which of this model's traces were cut off, so they would be graded as answers. "
    f"{USE_OURS}. Or drop think_end_token and enable_thinking=true, since the r2t tasks remove traces themselves."
)


class Generation(TypedDict, total=False):
    """What is logged about one sample."""

    # By the r2t tasks.
    acc: int
    extracted: str
    vote: int | None
    right_when_cut: list[int]
    verdict: dict[str, Any]  # BigCodeBench's.
    # With our models.
    trace: str
    tokens: int
    finish_reason: str
    unclosed: bool
    forced: bool


class Response(str):
    """An answer that remembers its prompt, its trace, its length and how it ended. lm-eval passes it on untouched."""

    completion: Completion
    prompt: str  # With the chat template applied.
    context: str  # All that the model read, with a mark for each vector.
    _request: Request
    _vocabulary: Vocabulary

    @classmethod
    def of(cls, request: Request, completion: Completion, vocabulary: Vocabulary, *, strip: bool = False) -> Response:
        text = _graded_text(completion)
        response = cls(text.lstrip() if strip else text)
        response.completion, response._request, response._vocabulary = completion, request, vocabulary
        return response

    def cut_answers(self) -> dict[int, str]:
        """What a run would have graded under each smaller budget of the curve, where that is any text at all."""
        rules = replace(self._request.rules, pause_after=None, pause_at_closer=False)
        state = SequenceState(replace(self._request, rules=rules, pool=False), self._vocabulary)
        tokens, answers = self.completion.tokens, {}
        for budget in takewhile(lambda budget: budget < len(tokens), CURVE_BUDGETS):
            state.extend(tokens[len(state.tokens) : budget])
            if state.may_have_answer and (text := _graded_text(state.completion())).strip():
                answers[budget] = text
        return answers

    def __getstate__(self) -> dict[str, object]:
        """Other processes get it after it is graded, and need neither the request nor the tokenizer."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def _graded_text(completion: Completion) -> str:
    """An unfinished trace is no answer, on any task."""
    return "" if completion.unclosed else completion.answer


def final_answer(response: str, prompt: str = "", think_end_token: object = None) -> str:
    """The text after the trace, or nothing if the trace was never closed. Other models leave their traces in."""
    if isinstance(response, Response):
        return response
    if response.startswith(GEMMA_CHANNEL.opener.rpartition(">")[2]):  # What decoding leaves of Gemma's delimiters.
        if str(think_end_token).isdigit():
            return ""
        raise R2TError(
            "This model's answers cannot be told from its traces, since decoding dropped the delimiters. "
            f"{USE_OURS}, or give think_end_token as the id of {GEMMA_CHANNEL.close_marker}."
        )
    if think_end_token and any(family.ends_open(prompt) for family in FAMILIES):
        raise R2TError(HIDDEN_BY_END_TOKEN)
    opened = opened_by(response)
    for family in [opened] if opened else FAMILIES:
        _, closer, answer = response.rpartition(family.close_marker)
        if (family.ends_open(prompt) and not closer) or answer.lstrip().startswith(family.open_marker):
            return ""
        response = answer.lstrip() if closer else answer
    return response


def check_traces_stay_visible(model: LM, apply_chat_template: bool) -> None:
    """Refuse a stock model whose responses would not show which traces were cut off."""
    tokenizer: Any = vars(model).get("tokenizer")  # Not a property, which might load one.
    if not apply_chat_template or not hasattr(tokenizer, "apply_chat_template"):
        return
    # These need transformers, which such a model has loaded.
    from r2t_lmeval.method.prompt import Chat, hides_its_template, load_tokenizer

    if hides_its_template(tokenizer) and MISTRAL_TAGS.close_marker in tokenizer.all_special_tokens:
        try:
            tokenizer = load_tokenizer(model._config.name_or_path)  # Both `hf` and `vllm` have it.
        except (R2TError, AttributeError) as error:  # No template says that the model does not think.
            raise _closer_is_dropped(MISTRAL_TAGS) from error
    if not getattr(tokenizer, "chat_template", None):
        return
    template_args = dict(getattr(model, "chat_template_args", None) or {})
    chat = Chat(tokenizer, template_args=template_args)
    family = chat.family
    opens_in_prompt = family.ends_open(model.apply_chat_template([{"role": "user", "content": "?"}]))
    shown_closer = tokenizer.decode(chat.encode_part(family.close_marker), skip_special_tokens=True)
    if family.close_marker not in shown_closer and family != GEMMA_CHANNEL:
        if opens_in_prompt or chat.thinks_by_default(family):
            raise _closer_is_dropped(family)
    elif opens_in_prompt and getattr(model, "think_end_token", None):
        raise R2TError(HIDDEN_BY_END_TOKEN)


def _closer_is_dropped(family: Delimiters) -> R2TError:
    return R2TError(
        f"This model's answers cannot be told from its traces, since decoding drops {family.close_marker}. {USE_OURS}."
    )


def describe_generation(answer: str) -> Generation:
    if not isinstance(answer, Response):
        return {}
    completion = answer.completion
    return {
        "trace": completion.trace,
        "tokens": len(completion.tokens),
        "finish_reason": completion.finish_reason,
        "unclosed": completion.unclosed,
        "forced": completion.forced,
    }
