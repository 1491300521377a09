"""The `Engine` of `vllm-r2t`. vLLM schedules and samples, and the shared transcript says when to stop."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
from vllm import RequestOutput

from r2t_lmeval.engines.protocol import Activity, Context, Listener, ModelInfo, ProbeScore, Request
from r2t_lmeval.engines.sampling import BROKEN
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.engines.vllm import parameters
from r2t_lmeval.engines.vllm.driver import URGENT, Driver, Pooling, Submission


class VLLMEngine:
    def __init__(self, driver: Driver, vocabulary: Vocabulary, description: ModelInfo, context_length: int) -> None:
        self._driver = driver
        self._vocabulary = vocabulary
        self._description = description
        self._context_length = context_length
        self._new_tokens = 0  # Since the listener was last told.

    def held_model(self) -> ModelInfo:
        return self._description

    def complete(self, requests: Sequence[Request], listener: Listener, activity: Activity) -> None:
        settings = [parameters.for_generating(request) for request in requests]
        if self._description.arithmetic == "float16":
            # It can overflow, and vLLM then writes tokens all the same. Only their log-probabilities show it.
            for each in settings:
                each.logprobs = 0
        self._driver.inputs.check({request.context.identity: request.context for request in requests}.values())
        activity.engines["vllm"] = "it was asked for"

        def report_step() -> None:
            tokens, self._new_tokens = self._new_tokens, 0
            listener.advance(tokens)
            activity.counters.tokens += tokens
            activity.counters.steps += tokens

        submissions = (
            Submission(
                request.context,
                each,
                partial(self._receive, request, SequenceState(request, self._vocabulary), listener),
            )
            for request, each in zip(requests, settings, strict=True)
        )
        preempted = self._driver.count_preempted()
        self._driver.run(submissions, report_step)
        activity.counters.preempted += self._driver.count_preempted() - preempted

    def embed_prompts(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        prompts = [context.prompt_alone() for context in contexts]
        means: dict[int, np.ndarray] = {}
        self._driver.run(
            Pooling(prompt, range(len(prompt)), partial(means.__setitem__, index))
            for index, prompt in enumerate(prompts)
        )
        return [means[index] for index in range(len(prompts))]

    def read(self, contexts: Sequence[Context], continuations: Sequence[Sequence[int]]) -> list[ProbeScore] | None:
        readings: dict[int, ProbeScore] = {}

        def receive(index: int, tokens: Sequence[int], output: RequestOutput) -> bool:
            scores = zip(tokens, output.prompt_logprobs[-len(tokens) :], strict=True)
            readings[index] = ProbeScore(surprise=-fmean(score[token].logprob for token, score in scores))
            return True

        submissions = [
            Submission(context, parameters.for_scoring(), partial(receive, index, tokens), tokens)
            for index, (context, tokens) in enumerate(zip(contexts, continuations, strict=True))
        ]
        if any(
            len(submission) >= self._context_length for submission in submissions
        ):  # vLLM needs room to write one more token.
            return None
        self._driver.run(submissions)
        return [readings[index] for index in range(len(submissions))]

    def _receive(self, request: Request, transcript: SequenceState, listener: Listener, output: RequestOutput) -> bool:
        written = output.outputs[0]
        is_broken = written.cumulative_logprob is not None and not math.isfinite(written.cumulative_logprob)
        for token in [BROKEN] if is_broken else written.token_ids:
            self._new_tokens += 1
            if transcript.append(token):
                self._finish(request, transcript, listener)
                return True
        return False

    def _finish(self, request: Request, transcript: SequenceState, listener: Listener) -> None:
        """e_th takes a second pass, since where a trace ends is known only afterwards."""
        completion = transcript.completion()
        span = transcript.thinking_span
        if span is None:
            listener.finish(request, completion)
            return

        def deliver(mean: np.ndarray) -> None:
            listener.finish(request, replace(completion, thinking_embedding=mean))

        offset = len(request.context)
        positions = range(offset + span.start, offset + span.stop)
        # Ahead of the queue, since the completion cannot be saved until then.
        self._driver.admit(Pooling(request.context, positions, deliver, completion.tokens[: span.stop]), URGENT)
