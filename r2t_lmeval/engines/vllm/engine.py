"""The `Engine` of `vllm-r2t`. vLLM schedules and samples, and our stop rules say when a sequence ends."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any

import numpy as np
import torch
from vllm import RequestOutput, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.inputs import EngineInput, MultiModalInput
from vllm.multimodal.inputs import MultiModalFieldElem, MultiModalKwargsItem, MultiModalSharedField, PlaceholderRange
from vllm.platforms import current_platform
from vllm.renderers import BaseRenderer
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.llm_engine import LLMEngine

from r2t_lmeval.digest import seed_from
from r2t_lmeval.engines.protocol import BROKEN, Activity, Context, Listener, Primer, ProbeScore, Request
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.engines.vllm.weights import CheckpointInfo
from r2t_lmeval.engines.vllm.worker import SPAN, WRITTEN
from r2t_lmeval.errors import R2TError

# A primed prompt takes a vector per token in memory, and an image megabytes. So only this many steps' worth of
# prompts wait in vLLM's queue.
QUEUED_STEPS = 4
VECTORS = "prompt_embeds"  # The modality that vLLM splices in without an encoder.
PLACEHOLDER = 0  # The token that vLLM puts under a vector.
TOP_LOGPROBS = 128  # Of each distribution, for the probe.
LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.01, 2.0
OUTPUT_PENALTIES = {"presence_penalty", "frequency_penalty"}  # They count only the tokens after the context.
PENALTIES = {"repetition_penalty", *OUTPUT_PENALTIES}
CHECK_TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps"
CHECK_TOLERANCE = 0.1  # Rounding may move a state by this share of what another vector does.


@dataclass(frozen=True)
class Job:
    """One request to vLLM."""

    context: Context
    parameters: SamplingParams
    receive: Callable[[RequestOutput], bool] = lambda _: True  # Takes each output, and says whether that is enough.


class VLLMEngine:
    def __init__(self, engine_for: Callable[[int], LLMEngine], vocabulary: Vocabulary, model: CheckpointInfo) -> None:
        """`engine_for` returns vLLM's engine, with room for a sequence of so many tokens."""
        self._engine_for = engine_for
        self._vocabulary = vocabulary
        self._model = model
        self._numbers = count()

    def model_info(self) -> CheckpointInfo:
        return self._model

    def complete(self, requests: Sequence[Request], listener: Listener, activity: Activity) -> None:
        def receive(request: Request, state: SequenceState, output: RequestOutput) -> bool:
            new, length = output.outputs[0], len(state.tokens)
            state.extend(new.token_ids if math.isfinite(new.cumulative_logprob or 0) else [BROKEN])
            activity.counters.steps += 1
            activity.counters.tokens += len(state.tokens) - length
            listener.advance(len(state.tokens) - length)
            if state.finish_reason:
                listener.finish(request, state.completion())
            return state.finish_reason is not None

        jobs = []
        for request in requests:
            parameters = generation_parameters(request)
            if self._model.compute_dtype == "float16":
                parameters.logprobs = 0  # Only these show an overflow, after which vLLM writes tokens all the same.
            state = SequenceState(request, self._vocabulary)
            jobs.append(Job(request.context.followed_by(request.written), parameters, partial(receive, request, state)))
        engine = self._engine_holding(jobs)
        for context in {request.context.identity: request.context for request in requests}.values():
            build_input(engine.renderer, context)  # Refuse now what would be refused in the midst of the job.
        activity.engines["vllm"] = "it was asked for"
        preempted = engine.collective_rpc("r2t_count_preempted")[0]
        self._run(engine, jobs, listener)
        activity.counters.preempted += engine.collective_rpc("r2t_count_preempted")[0] - preempted

    def embed(self, contexts: Sequence[Context], spans: Sequence[range], listener: Listener) -> list[np.ndarray]:
        jobs = [Job(context, pooling_parameters(span)) for context, span in zip(contexts, spans, strict=True)]
        engine = self._engine_holding(jobs)
        names = self._run(engine, jobs, listener)
        sums = {name: each for worker in engine.collective_rpc("r2t_take_sums") for name, each in worker.items()}
        means = []
        for name, span in zip(names, spans, strict=True):
            seen, total = sums.get(name, (0, b""))
            if seen != len(span):
                raise R2TError(
                    f"vLLM showed the hidden states of {seen} of {len(span)} positions, so e_in and e_th would be "
                    "wrong. Drop the arguments that tune vLLM, or use --model hf-r2t."
                )
            means.append(np.frombuffer(total, dtype=np.float64) / seen)
        if not np.isfinite(means).all():
            raise R2TError("The model's hidden states are not finite. Load it with dtype=bfloat16 or dtype=float32.")
        return means

    def score(
        self, contexts: Sequence[Context], continuations: Sequence[Sequence[int]], listener: Listener
    ) -> list[ProbeScore]:
        config = self._engine_for(0).model_config
        scores: dict[int, ProbeScore] = {}

        def receive(index: int, tokens: Sequence[int], output: RequestOutput) -> bool:
            scores[index] = _probe_score(tokens, output.prompt_logprobs[-len(tokens) :], config.get_vocab_size())
            return True

        # vLLM needs room to write one more token. All are cut alike, since their distributions are compared.
        room = max(self._model.context_length - max(map(len, contexts)) - 1, 1)
        parameters = SamplingParams(
            temperature=0, max_tokens=1, detokenize=False, prompt_logprobs=TOP_LOGPROBS, flat_logprobs=True
        )
        jobs = [
            Job(context.followed_by(tokens[:room]), parameters, partial(receive, index, tokens[:room]))
            for index, (context, tokens) in enumerate(zip(contexts, continuations, strict=True))
        ]
        self._run(self._engine_holding(jobs), jobs, listener)
        return [scores[index] for index in range(len(jobs))]

    def self_check(self) -> None:
        """A token's own embedding, injected, must act as the token does, and another's must not."""
        config, model = self._engine_for(0).vllm_config, self._model
        text = self._vocabulary.tokenizer.encode(CHECK_TEXT, add_special_tokens=False)
        # The token under a vector matters to some models, such as a Gemma with per-layer inputs.
        has_per_layer_inputs = getattr(config.model_config.hf_text_config, "hidden_size_per_layer_input", 0)
        token = PLACEHOLDER if has_per_layer_inputs or config.model_config.requires_raw_input_tokens else text[-1]
        # Longer than a page, so that a prefix cache which hid positions would show.
        length = min(config.cache_config.block_size + len(text), model.context_length - 2)
        plain = Context(tuple(text[index % len(text)] for index in range(length)), suffix=(token,))

        def state(context: Context, start: int = length) -> np.ndarray:
            return self.embed([context], [range(start, length + 1)], Listener())[0]  # A batch changes the rounding.

        expected = state(plain)
        state(plain, start=0)  # A mean that lacks a position is refused.
        if expected.shape != (model.width,):
            raise R2TError(
                f"{model.name} does not give one hidden state of its embeddings' width per token, so Rotate2Think "
                "does not apply to it."
            )
        injected = [replace(plain, suffix=(PLACEHOLDER,), primer=Primer(model.embed([t]))) for t in (token, text[0])]
        error, effect = (np.linalg.norm(state(context) - expected) for context in injected)
        if not error < CHECK_TOLERANCE * effect:
            raise R2TError(
                f"vLLM does not pass a primer to {model.name} as transformers does: a token's own embedding moved the "
                f"final hidden state by {error:.3g}, and another's by {effect:.3g}. Use --model hf-r2t."
            )

    def _engine_holding(self, jobs: Sequence[Job]) -> LLMEngine:
        return self._engine_for(max((len(job.context) + job.parameters.max_tokens for job in jobs), default=0))

    def _run(self, engine: LLMEngine, jobs: Sequence[Job], listener: Listener) -> list[str]:
        """Do the jobs, and return the names that they had in vLLM's workers."""
        queue_tokens = QUEUED_STEPS * engine.vllm_config.scheduler_config.max_num_batched_tokens
        pending, names = deque(jobs), []
        running: dict[str, Job] = {}
        unread: dict[str, int] = {}  # The lengths of those that have given no output yet.
        try:
            while pending or running:
                while pending and sum(unread.values()) < queue_tokens:
                    name, job = f"r2t-{next(self._numbers)}", pending.popleft()
                    names.append(engine.add_request(name, build_input(engine.renderer, job.context), job.parameters))
                    running[name], unread[name] = job, len(job.context)
                for output in engine.step():
                    name = output.request_id
                    if name in unread:
                        listener.read(unread.pop(name))
                    if running[name].receive(output):
                        engine.abort_request([name])  # vLLM knows only some of the stop rules.
                        del running[name]
                    elif output.finished:
                        raise R2TError(f"vLLM ended a request early ({output.outputs[0].finish_reason}). See its log.")
        except EngineDeadError as error:
            raise R2TError(
                "vLLM's engine died, and its log above says why. If memory ran out, lower gpu_memory_utilization or "
                "max_num_seqs. With --output_path or --use_cache, the same command resumes."
            ) from error
        finally:
            engine.abort_request(list(running))
        return names


def generation_parameters(request: Request) -> SamplingParams:
    """The settings for what is left of a request. What vLLM's sampler lacks is refused, never dropped."""
    sampling, extras, written = request.sampling, request.extras, request.written
    if unknown := sorted(extras.keys() - {*PENALTIES, "min_new_tokens", "suppress_tokens"}):
        raise R2TError(
            f"vllm-r2t does not have the generation argument {unknown[0]}, which the task, --gen_kwargs or the "
            "checkpoint sets. Drop it, or use --model hf-r2t."
        )
    if not sampling.greedy and not LOWEST_TEMPERATURE <= sampling.temperature <= HIGHEST_TEMPERATURE:
        raise R2TError(
            f"vLLM samples at temperatures from {LOWEST_TEMPERATURE} to {HIGHEST_TEMPERATURE}, not at "
            f"{sampling.temperature}. Change it, or use --model hf-r2t."
        )
    # The random numbers that chose the written tokens must not choose the next ones too.
    seed = seed_from(request.seed, len(written)) if written else request.seed
    try:
        return SamplingParams(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=None if sampling.greedy else seed,
            max_tokens=request.rules.budget - len(written),
            min_tokens=max(min(extras.get("min_new_tokens", 0), request.rules.budget) - len(written), 0),
            logit_bias=dict.fromkeys(extras.get("suppress_tokens", ()), -math.inf) or None,
            ignore_eos=True,  # Only the request's end tokens count.
            stop_token_ids=list(request.rules.end_tokens),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={WRITTEN: list(written)} if OUTPUT_PENALTIES & extras.keys() else None,
            **{name: extras[name] for name in PENALTIES & extras.keys()},
        )
    except (VLLMValidationError, ValueError, TypeError) as error:
        raise R2TError(f"vLLM refuses the generation arguments {extras}: {error}") from error


def pooling_parameters(span: range) -> SamplingParams:
    """Positions that come from the prefix cache have no hidden states, so it is not read."""
    extra = {SPAN: [span.start, span.stop]}
    return SamplingParams(
        temperature=0, max_tokens=1, detokenize=False, skip_reading_prefix_cache=True, extra_args=extra
    )


def _probe_score(tokens: Sequence[int], tops: Sequence[dict[int, Any]], vocabulary_size: int) -> ProbeScore:
    """`tops` has each position's likeliest tokens and the one that is there. All others share what is left evenly."""
    log_probs = np.empty((len(tokens), vocabulary_size), dtype=np.float16)
    for row, top in zip(log_probs, tops, strict=True):
        known = np.array([each.logprob for each in top.values()])
        left = max(1 - np.exp(known).sum(), np.finfo(np.float32).eps)  # Less than that is lost in rounding.
        row[:] = np.log(left / max(vocabulary_size - len(top), 1))
        row[list(top)] = known
    return ProbeScore(-fmean(top[token].logprob for token, top in zip(tokens, tops, strict=True)), log_probs)


def build_input(renderer: BaseRenderer, context: Context) -> EngineInput:
    """A context as vLLM takes it: tokens, images and the primer's vectors."""
    prompt = _expand_images(renderer, context) if context.load_images else {}
    prompt["prompt_token_ids"] = list(context.tokens)
    if context.primer:
        vectors = torch.tensor(context.primer.vectors).to(renderer.model_config.dtype)
        if not vectors.isfinite().all():
            raise R2TError(f"The primer is too large for {vectors.dtype}. Use dtype=bfloat16, or a smaller scale.")
        start = len(context.prompt) + context.primer_index
        if context.load_images:  # A prompt with `prompt_embeds` would lose its images without a word.
            _add_vectors(prompt, start, vectors, context.primer.identity)
        else:
            places = range(start, start + len(vectors))
            prompt["prompt_embeds"] = torch.nn.functional.pad(vectors, (0, 0, start, len(context) - places.stop))
            prompt["prompt_is_token_ids"] = [place not in places for place in range(len(context))]
    return prompt if context.load_images else renderer.render_cmpl([prompt])[0]


def _expand_images(renderer: BaseRenderer, context: Context) -> MultiModalInput:
    if renderer.model_config.is_mm_prefix_lm and current_platform.is_cpu():
        raise R2TError(
            f"{renderer.model_config.model} attends both ways within an image, and vLLM does not do that on a CPU. "
            "Use a GPU, or --model hf-r2t."
        )
    images = [image.convert("RGB") for image in context.images]
    prompt = {"prompt_token_ids": list(context.unexpanded_prompt), "multi_modal_data": {"image": images}}
    try:
        (built,) = renderer.render_cmpl([prompt], skip_mm_cache=True)  # It would take what is only checked for sent.
    except Exception as error:  # Each family's processor has errors of its own.
        raise R2TError(
            f"vLLM refuses a prompt with {len(images)} image(s): {error} Check limit_mm_per_prompt, or use "
            "--model hf-r2t."
        ) from error
    if tuple(built["prompt_token_ids"]) != context.prompt:
        raise R2TError(
            f"vLLM turns a prompt with images into other tokens than the checkpoint's processor does "
            f"({len(built['prompt_token_ids'])} against {len(context.prompt)}). Drop mm_processor_kwargs, or use "
            "--model hf-r2t."
        )
    return built


def _add_vectors(built: MultiModalInput, start: int, vectors: torch.Tensor, identity: str) -> None:
    """As vLLM does for a chat message that has both images and embeddings."""
    built["prompt_token_ids"][start : start + len(vectors)] = [PLACEHOLDER] * len(vectors)
    item = MultiModalKwargsItem({"embedding": MultiModalFieldElem(vectors, MultiModalSharedField(batch_size=1))})
    built["mm_kwargs"][VECTORS] = [item]
    built["mm_hashes"] = {**built["mm_hashes"], VECTORS: [identity]}
    built["mm_placeholders"] = {**built["mm_placeholders"], VECTORS: [PlaceholderRange(start, len(vectors))]}
