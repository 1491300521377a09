"""Strings that carry more than their text through lm-eval, which passes them on untouched."""

from typing import Any

from r2t_lmeval.engines.protocol import Completion


class Conversation(str):
    """A rendered prompt that remembers its messages, so that it can be rendered again for a mode or with images."""

    messages: list[dict[str, object]]
    add_generation_prompt: bool

    @classmethod
    def of(cls, text: str, messages: list[dict[str, Any]], add_generation_prompt: bool) -> "Conversation":
        conversation = cls(text)
        conversation.messages, conversation.add_generation_prompt = messages, add_generation_prompt
        return conversation


class Response(str):
    """An answer that remembers its prompt, its trace, its length and how it ended."""

    completion: Completion
    prompt: str  # As the model read it.

    @classmethod
    def of(cls, completion: Completion, prompt: str, *, strip: bool = False) -> "Response":
        """An unfinished trace is no answer, on any task."""
        text = "" if completion.unclosed else completion.answer
        response = cls(text.lstrip() if strip else text)
        response.completion, response.prompt = completion, prompt
        return response
