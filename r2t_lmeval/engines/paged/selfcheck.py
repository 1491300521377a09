"""Checks on each GPU and model, since the kernels, the compiler and the graphs differ with both.

The kernels are compared with plain torch at the model's own shapes, and a short trial run with the stock model.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from r2t_lmeval.engines import sampling as plain
from r2t_lmeval.engines.delimiters import THINK_TAGS
from r2t_lmeval.engines.forward import attention_implementation, read_rows
from r2t_lmeval.engines.paged.attention import step_attention
from r2t_lmeval.engines.paged.cache import PAGE, WIDEST_STEP, LayerShape, PageTable, Unsupported, pages_for
from r2t_lmeval.engines.paged.stepper import choose_tokens
from r2t_lmeval.engines.protocol import Context, Request, StopRules
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.engines.settings import Sampling

# Words of the question, and budget. The batch shrinks, so that more than one graph is tried. They are short, so that
# they fit wherever a job does: the kernel check tries long sequences.
TRIALS = ((6, 12), (60, 12), (12, 4), (18, 4))
QUESTION = " ".join(f"What is the square of {number}?" for number in range(2, 20))
NOISE_FACTOR, ROUNDINGS = 3, 4
MAX_ERROR = 0.25  # States of all zeros are off by 1.
# Tokens cached before the step: enough to give each slice several blocks, none, and a step that crosses a page.
CACHED = (2300, 0, PAGE - 1)
# The kernel rounds its weights and its result to the model's dtype, and nothing else.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
SAMPLED_ROWS = 32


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
    words = QUESTION.split()
    prompts = [_chat_prompt(vocabulary.tokenizer, " ".join(words[:count])) for count in range(1, len(words))]
    crossing = max(prompts, key=lambda prompt: len(prompt) % PAGE)  # Its answer runs over the end of a page.
    trials = [(crossing, TRIALS[0][1]), *((prompts[count], budget) for count, budget in TRIALS)]
    requests = [
        Request(Context(prompt), StopRules(budget, (), (), THINK_TAGS, False, "none"), sampling, pool=True)
        for prompt, budget in trials
    ]
    recorders = {request: _Recorder(request, vocabulary) for request in requests}
    run(dict(recorders))
    errors, size_errors, noises = np.array([_differences(model, *pair) for pair in recorders.items()]).T
    allowed = NOISE_FACTOR * noises.max() + max(ROUNDINGS * torch.finfo(model.dtype).eps, 1e-3)
    if not allowed <= MAX_ERROR:  # Stock is too unsteady to judge by, except for the states' size.
        errors, allowed = size_errors, MAX_ERROR
    if not errors.max() <= allowed:
        raise Unsupported(f"its trial run was {errors.max():.1%} off the stock model, and {allowed:.1%} is allowed")


def _chat_prompt(tokenizer: PreTrainedTokenizerBase, question: str) -> tuple[int, ...]:
    """On bare text, a chat model's states may be so chaotic that rounding alone changes them wholly."""
    if not tokenizer.chat_template:
        return tuple(tokenizer.encode(question))
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tuple(tokenizer.encode(str(text), add_special_tokens=False))


def _differences(model: PreTrainedModel, request: Request, recorder: _Recorder) -> np.ndarray:
    """Relative to stock's SDPA states: how far off the engine's are, how far their size is, and stock's eager ones."""
    context, states = request.context, []
    for name in ("sdpa", "eager"):
        with attention_implementation(model, name):
            _, hidden = read_rows(model, [context], [[*context.tokens, *recorder.tokens[:-1]]])
        states.append(hidden[0, len(context) :].float().cpu().numpy())
    (stock, eager), ours, norm = states, np.stack(recorder.states), np.linalg.norm
    return np.array([norm(ours - stock), abs(norm(ours) - norm(stock)), norm(eager - stock)]) / norm(stock)


def check_kernels(model: PreTrainedModel, layer_shapes: Sequence[LayerShape], drafts: int, sampling: Sampling) -> None:
    """Raise `Unsupported` unless attention is right at each layer shape and step width, and sampling is too."""
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    for shape in {(each.key_heads, each.head_size, each.window): each for each in layer_shapes}.values():
        # Recomputing takes steps of any width. The last two reach the kernel's other block sizes.
        for width in sorted({1, 1 + drafts, max(32 * shape.key_heads // heads, 1), WIDEST_STEP}):
            error = attention_error(shape, heads, width, model.dtype, model.device)
            if not error <= TOLERANCES[model.dtype]:
                raise Unsupported(
                    f"its attention was {error:.1%} off for heads of size {shape.head_size} in steps of {width} tokens"
                )
    if plain.spans_vocabulary(sampling, config.vocab_size):
        wrong = sampling_errors(sampling, config.vocab_size, model.dtype, model.device)
        if wrong > 1:  # Rounding may, rarely, move a token across the edge of top-p.
            raise Unsupported(f"its sampler chose {wrong} of {SAMPLED_ROWS} tokens wrongly")


def attention_error(shape: LayerShape, heads: int, width: int, dtype: torch.dtype, device: torch.device) -> float:
    """The largest relative error of any one token's attention, in a step of `width` tokens of three sequences."""
    generator = torch.Generator().manual_seed(0)
    lengths = [cached + width for cached in CACHED]
    table = _interleaved_table(shape.window, lengths, device)
    size = (shape.key_heads, shape.head_size)
    # What was never written must never be read.
    pool = torch.full((2, (table.capacity + 1) * PAGE, *size), torch.nan, dtype=dtype, device=device)
    histories = [torch.randn(2, length, *size, generator=generator).to(device, dtype) for length in lengths]
    for slot, (cached, history) in enumerate(zip(CACHED, histories, strict=True)):
        visible = torch.arange(table.first_visible(cached), cached, device=device)
        pool[:, table.places(torch.full_like(visible, slot), visible)] = history[:, visible]
    positions = torch.tensor(CACHED, device=device)[:, None] + torch.arange(width, device=device)
    queries = torch.randn(len(CACHED), width, heads, shape.head_size, generator=generator).to(device, dtype)
    scale = shape.head_size**-0.5

    attention = step_attention(table, torch.arange(len(CACHED), device=device), positions)
    keys, values = torch.cat([history[:, -width:] for history in histories], dim=1)
    attention.store(pool, keys, values)
    result = attention.attend(pool, queries.flatten(0, 1), scale)
    exact = torch.cat([_exact(*pair, shape.window, scale) for pair in zip(queries, histories, strict=True)])
    return float(((result - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)).max())


def sampling_errors(sampling: Sampling, vocabulary: int, dtype: torch.dtype, device: torch.device) -> int:
    """How many rows of random logits, from flat to peaked, give another token on `device` than on the CPU."""
    logits = torch.randn(SAMPLED_ROWS, vocabulary, generator=torch.Generator().manual_seed(0))
    logits = (logits * torch.linspace(0.5, 8, SAMPLED_ROWS)[:, None]).to(dtype)
    counters = torch.arange(SAMPLED_ROWS)
    chosen = choose_tokens(logits.to(device), counters.to(device), counters.to(device), sampling)
    return int((chosen.cpu() != plain.choose_tokens(logits, counters, counters, sampling)).sum())


def _interleaved_table(window: int | None, lengths: Sequence[int], device: torch.device) -> PageTable:
    """The sequences take pages in turns, so that positions do not map to places in order."""
    pages = sum(pages_for(length, None) for length in lengths)
    table = PageTable(window, pages, len(lengths), max(lengths), device)
    for reach in range(PAGE, max(lengths) + PAGE, PAGE):
        for slot, length in enumerate(lengths):
            table.reserve(slot, 0, min(reach, length))
    table.flush()
    return table


def _exact(queries: torch.Tensor, history: torch.Tensor, window: int | None, scale: float) -> torch.Tensor:
    """Attention of a sequence's last tokens. In float64, since a GPU may be set to round float32 products."""
    _, length, key_heads, _ = history.shape
    positions = torch.arange(length, device=history.device)
    age = positions[-len(queries) :, None, None] - positions
    is_hidden = (age < 0) | (age >= (window or length))
    results = []
    for head, group in enumerate(queries.chunk(key_heads, dim=1)):
        keys, values = history[:, :, head].double()
        scores = group.double() @ keys.T * scale
        results.append(scores.masked_fill(is_hidden, -torch.inf).softmax(dim=-1) @ values)
    return torch.cat(results, dim=1)
