"""A short trial on each GPU and model, since the kernel, the compiler and the graphs differ with both."""

from collections.abc import Callable

import numpy as np
import torch
from transformers import PreTrainedModel

from r2t_lmeval.engines.delimiters import THINK_TAGS
from r2t_lmeval.engines.forward import attention_implementation, read_rows
from r2t_lmeval.engines.paged.cache import PAGE
from r2t_lmeval.engines.paged.layers import Unsupported
from r2t_lmeval.engines.protocol import Context, Request, StopRules
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.engines.settings import Sampling

# Prompt length and budget. They cross a page, and the batch shrinks, so that more than one graph is tried.
# They are short, so that they fit wherever a job does: `kernel_check.py` tries long sequences.
TRIALS = ((9, 12), (PAGE - 4, 12), (2 * PAGE + 20, 12), (20, 4), (30, 4))
NOISE_FACTOR, ROUNDINGS = 3, 4
MAX_ERROR = 0.25  # However noisy the model is. States of all zeros are off by 1.


class _Recorder(SequenceState):
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        super().__init__(request, vocabulary)
        self.states: list[np.ndarray] = []

    def append(self, token: int, hidden: np.ndarray | None = None) -> bool:
        if hidden is not None:
            self.states.append(hidden.copy())
        return super().append(token)


def check_against_stock(
    run: Callable[[dict[Request, SequenceState]], None],
    model: PreTrainedModel,
    vocabulary: Vocabulary,
    sampling: Sampling,
) -> None:
    """Raise `Unsupported` unless `run`'s hidden states are about as near stock's as its two back ends are."""
    text = " ".join(f"The square of {number} is {number**2}." for number in range(40))
    tokens = tuple(vocabulary.tokenizer.encode(text, verbose=False))
    requests = [
        Request(Context(tokens[:length]), StopRules(budget, (), (), THINK_TAGS, False, "none"), sampling, pool=True)
        for length, budget in TRIALS
    ]
    recorders = {request: _Recorder(request, vocabulary) for request in requests}
    run(dict(recorders))
    differences = [_differences(model, request, recorder) for request, recorder in recorders.items()]
    errors, noises = zip(*differences, strict=True)
    rounding = max(ROUNDINGS * torch.finfo(model.dtype).eps, 1e-3)
    allowed = min(NOISE_FACTOR * max(noises) + rounding, MAX_ERROR)
    if not all(error <= allowed for error in errors):
        raise Unsupported(f"its trial run was {np.max(errors):.1%} off the stock model, and {allowed:.1%} is allowed")


def _differences(model: PreTrainedModel, request: Request, recorder: _Recorder) -> tuple[float, float]:
    """How far the engine's states, and stock's eager ones, are from stock's SDPA ones, relative to their size."""
    context, states = request.context, []
    for name in ("sdpa", "eager"):
        with attention_implementation(model, name):
            _, hidden = read_rows(model, [context], [[*context.tokens, *recorder.tokens[:-1]]])
        states.append(hidden[0, len(context) :].float().cpu().numpy())
    stock, eager = states
    size = np.linalg.norm(stock)
    return float(np.linalg.norm(np.stack(recorder.states) - stock) / size), float(np.linalg.norm(eager - stock) / size)
