"""A request's settings in vLLM's terms. What its sampler lacks is refused, never dropped."""

import math
from typing import Any

from transformers import GenerationConfig
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind

from r2t_lmeval.engines.protocol import Request
from r2t_lmeval.engines.vllm.worker import SPAN
from r2t_lmeval.errors import R2TError

LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.01, 2.0
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
EXTRAS = (*PENALTIES, "min_new_tokens", "suppress_tokens")


class VLLMGenerationConfig(GenerationConfig):
    """Its fields are the generation arguments that are known, so it adds those that only vLLM has."""

    def __init__(self, **settings: Any) -> None:
        self.presence_penalty = self.frequency_penalty = None
        super().__init__(**settings)


def for_generating(request: Request) -> SamplingParams:
    sampling, extras = request.sampling, request.extras
    if unknown := sorted(extras.keys() - set(EXTRAS)):
        raise R2TError(
            f"vllm-r2t does not have the generation argument {unknown[0]}, which the task, --gen_kwargs or the "
            "checkpoint sets. Drop it, or use --model hf-r2t."
        )
    if not sampling.greedy and not LOWEST_TEMPERATURE <= sampling.temperature <= HIGHEST_TEMPERATURE:
        raise R2TError(
            f"vLLM samples at temperatures from {LOWEST_TEMPERATURE} to {HIGHEST_TEMPERATURE}, not at "
            f"{sampling.temperature}. Change it, or use --model hf-r2t."
        )
    try:
        return SamplingParams(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=None if sampling.greedy else request.seed,
            max_tokens=request.rules.budget,
            min_tokens=min(extras.get("min_new_tokens", 0), request.rules.budget),
            logit_bias=dict.fromkeys(extras.get("suppress_tokens", ()), -math.inf) or None,
            # Only the request's end tokens. Its other stop rules need the transcript.
            ignore_eos=True,
            stop_token_ids=list(request.rules.end_tokens),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            **{name: extras[name] for name in PENALTIES if name in extras},
        )
    except (VLLMValidationError, ValueError, TypeError) as error:
        raise R2TError(f"vLLM refuses the generation arguments {extras}: {error}") from error


def for_pooling(span: range) -> SamplingParams:
    """Positions that come from the prefix cache have no hidden states, so it is not read."""
    extra = {SPAN: [span.start, span.stop]}
    return SamplingParams(
        temperature=0, max_tokens=1, detokenize=False, skip_reading_prefix_cache=True, extra_args=extra
    )


def for_scoring() -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=1, detokenize=False, prompt_logprobs=0)
