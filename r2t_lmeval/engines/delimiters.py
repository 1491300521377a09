"""How each model family writes its think block."""

import re
from dataclasses import dataclass

from r2t_lmeval.errors import R2TError


@dataclass(frozen=True)
class Delimiters:
    opener: str
    closer: str

    def __post_init__(self) -> None:
        if not self.open_marker or not self.close_marker or self.open_marker == self.close_marker:
            raise R2TError(
                f"think_open={self.opener!r} and think_close={self.closer!r} cannot mark a trace. "
                "Give two different delimiters that are not blank."
            )

    @property
    def open_marker(self) -> str:
        return self.opener.strip()

    @property
    def close_marker(self) -> str:
        return self.closer.strip()

    def overridden(self, opener: str | None, closer: str | None) -> Delimiters:
        r"""Replace either delimiter by a typed one, in which `\n` arrives as two characters."""
        return Delimiters(
            self.opener if opener is None else opener.replace("\\n", "\n"),
            self.closer if closer is None else closer.replace("\\n", "\n"),
        )

    def ends_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open_marker)

    def without_block(self, prompt: str) -> str:
        """Drop the opener, closer or empty block that a template appends. Markers before the end are text."""
        head = prompt.rstrip().removesuffix(self.close_marker)
        if self.ends_open(head):
            return head.rstrip().removesuffix(self.open_marker)
        return head if prompt.rstrip().endswith(self.close_marker) else prompt


THINK_TAGS = Delimiters("<think>\n", "\n</think>")  # Qwen3, Phi-4, SmolLM3, R1, GLM, Nemotron
GEMMA_CHANNEL = Delimiters("<|channel>thought\n", "\n<channel|>")
MISTRAL_TAGS = Delimiters("[THINK]", "[/THINK]")  # Magistral, Ministral
SEED_TAGS = Delimiters("<seed:think>", "</seed:think>")
KIMI_TAGS = Delimiters("\u25c1think\u25b7", "\u25c1/think\u25b7")
HARMONY_CHANNELS = Delimiters(  # gpt-oss
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
)
FAMILIES = (GEMMA_CHANNEL, MISTRAL_TAGS, SEED_TAGS, KIMI_TAGS, HARMONY_CHANNELS, THINK_TAGS)
THINK_UNASKED = (SEED_TAGS, KIMI_TAGS, HARMONY_CHANNELS)  # Their prompts show no sign of it.

# How families that are not listed open a trace: <thought>, <|begin_of_thought|>, [REASONING] and so on.
THINKING_TAG = re.compile(
    r"(?P<left><\|?|\[)(?P<name>[\w:\u2581]{0,20}(?i:think|thought|reason|scratchpad)[\w:\u2581]{0,20})(?P<right>\|?>|\])"
)
OPENER_STARTS = ("", "<", "[", "\u25c1", "\ufffd")  # Nothing yet, an opener's first character, or part of one.
OPENER_TOKENS = 64  # More than any opener takes, with the blank space before it.
STRAY_TRACES = 0.1  # Up to this share of a task's samples, an unexpected trace is an accident.
OPPOSITES = {"begin": "end", "start": "end", "BEGIN": "END", "START": "END"}


def family_of(chat_template: str) -> Delimiters:
    """The family whose closer a template names. gpt-oss's has its closer in pieces, but its opener whole."""
    if HARMONY_CHANNELS.open_marker in chat_template:
        return HARMONY_CHANNELS
    return next((family for family in FAMILIES if family.close_marker in chat_template), THINK_TAGS)


def opened_by(text: str) -> Delimiters | None:
    """The delimiters of the trace with which `text` begins, if it begins with one."""
    text = text.lstrip()
    for family in FAMILIES:
        if text.startswith(family.open_marker):
            return family
    tag = THINKING_TAG.match(text)
    if not tag:
        return None
    closing_name = re.sub("|".join(OPPOSITES), lambda word: OPPOSITES[word[0]], tag["name"])
    if closing_name == tag["name"]:
        closing_name = f"/{closing_name}"
    return Delimiters(tag[0], f"{tag['left']}{closing_name}{tag['right']}")
