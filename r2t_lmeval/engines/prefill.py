"""Reading contexts with the model's own attention, and a prefix that they share only once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import psutil
import torch
from transformers import DynamicCache, PreTrainedModel

from r2t_lmeval.engines.devices import OOM_HINT, is_oom, release_memory
from r2t_lmeval.engines.forward import (
    ModelOutput,
    can_read_in_chunks,
    can_share_batch,
    injected,
    primer_vectors,
    read_rows,
)
from r2t_lmeval.engines.protocol import Context, Listener
from r2t_lmeval.errors import R2TError

Tokens = tuple[int, ...]
MAX_DEPTH = 32  # Of prefixes within prefixes.
BATCH_TOKENS = 4096
CPU_PADDING = 1.1  # A CPU pays in full for padding; a GPU pays for each pass.
CPU_PASS_COST, GPU_PASS_COST = 32, 512  # What one more pass costs, in tokens.
CPU_PASS_TOKENS = 1024  # More are read no faster, and would leave the progress bar standing.
CHUNK = 1024  # Tokens of a long trace that one pass reads.
KEPT_SHARE = 8  # Prompts that were read for e_in may keep this fraction of the free memory.


def shared_prefixes(prompts: Iterable[Tokens], pass_cost: int) -> dict[Tokens, Tokens]:
    """Give prompts the prefixes that save most reading, if each prefix costs `pass_cost` tokens more than its own."""
    ordered = sorted(prompts)
    overlaps = [_overlap(first, second) for first, second in pairwise(ordered)]
    if not overlaps:
        return {}
    _, groups = _best_groups(overlaps, 0, len(ordered), pass_cost, MAX_DEPTH)
    prefixes: dict[Tokens, Tokens] = {}
    for start, end, length in groups:
        prefixes |= dict.fromkeys(ordered[start:end], ordered[start][:length])
    return prefixes


def _overlap(first: Tokens, second: Tokens) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _best_groups(
    overlaps: Sequence[int], start: int, end: int, pass_cost: int, depth: int
) -> tuple[int, list[tuple[int, int, int]]]:
    """Return the tokens that the prompts from `start` to `end` can save, and each group's bounds and prefix length."""
    if end - start < 2 or not depth:
        return 0, []
    length = min(overlaps[start : end - 1])
    cuts = [start, *(index + 1 for index in range(start, end - 1) if overlaps[index] == length), end]
    parts = [_best_groups(overlaps, first, last, pass_cost, depth - 1) for first, last in pairwise(cuts)]
    saved_apart = sum(saved for saved, _ in parts)
    saved_together = length * (end - start - 1) - pass_cost
    if saved_together > saved_apart:
        return saved_together, [(start, end, length)]
    return saved_apart, [group for _, groups in parts for group in groups]


@dataclass(frozen=True)
class _CachedPrefix:
    """The beginning of a context, already read."""

    layers: list[torch.Tensor]  # [keys or values, key heads, tokens, head size] each.
    hidden: torch.Tensor  # [tokens, D]

    @classmethod
    def of_row(cls, cache: DynamicCache, row: int, hidden: torch.Tensor) -> _CachedPrefix:
        length = len(hidden)
        layers = [torch.stack([keys[row, :, -length:], values[row, :, -length:]]) for keys, values, *_ in cache]
        return cls(layers, hidden)

    @property
    def nbytes(self) -> int:
        return self.hidden.nbytes + sum(layer.nbytes for layer in self.layers)


class PromptReader:
    def __init__(self, model: PreTrainedModel, *, reuses: bool) -> None:
        """`reuses` says that the model can continue from plain keys and values, as those of the paged engine can."""
        self.batch_tokens = BATCH_TOKENS
        self._model = model
        self._reuses = reuses
        self._on_cpu = model.device.type == "cpu"
        self._prefixes: dict[Tokens, Tokens] = {}  # By prompt.
        self._last_prefix: dict[Tokens, _CachedPrefix] = {}
        self._kept: dict[str, _CachedPrefix] = {}  # Prompts that were read for e_in, until their primed contexts are.
        self._spare_bytes = 0  # For more of them.

    @property
    def longest_prefix(self) -> int:
        """The most tokens that the expected job will keep between batches."""
        return max(map(len, self._prefixes.values()), default=0)

    def expect(self, contexts: Iterable[Context]) -> None:
        """Begin a job, by finding the prefixes that its contexts share."""
        prompts = [context.prompt for context in _distinct(contexts) if not context.load_images]
        pass_cost = CPU_PASS_COST if self._on_cpu else GPU_PASS_COST
        self._prefixes = shared_prefixes(prompts, pass_cost) if self._reuses else {}
        self._last_prefix = {}

    def forget(self) -> None:
        """Free what was kept."""
        self._prefixes, self._last_prefix, self._kept = {}, {}, {}
        self.batch_tokens = BATCH_TOKENS

    def batches(self, contexts: Iterable[Context]) -> Iterator[list[Context]]:
        """Group the distinct contexts into batches of like prefix, length and suffix."""
        batch: list[Context] = []
        for context in sorted(_distinct(contexts), key=lambda context: (self._prefix_of(context), -len(context))):
            if batch and not self._has_room(batch, context):
                yield batch
                batch = []
            batch.append(context)
        if batch:
            yield batch

    def prefill(self, batch: Sequence[Context]) -> tuple[torch.Tensor, DynamicCache]:
        """Read one of `batches`. Return the first new token's logits, [B, V], and a left-padded cache."""
        output, _, cache = self.read(batch)
        assert cache is not None
        return output.logits[:, -1], cache

    def embed(self, contexts: Sequence[Context], spans: Sequence[range], listener: Listener) -> list[np.ndarray]:
        """On a CPU the prompts are kept, since a primed run reads them next. A GPU's memory is worth more."""
        span_of = {context.identity: span for context, span in zip(contexts, spans, strict=True)}
        self.forget()
        self.expect(contexts)
        self._spare_bytes = psutil.virtual_memory().available // KEPT_SHARE if self._on_cpu else 0
        embeddings: dict[str, np.ndarray] = {}
        while missing := [context for context in contexts if context.identity not in embeddings]:
            try:
                for batch in self.batches(missing):
                    embeddings |= self._embed(batch, span_of, listener)
                break
            except RuntimeError as error:
                if not is_oom(error):
                    raise
            release_memory()
            if len(batch) == 1:
                raise R2TError(f"The GPU has no memory to read a prompt of {len(batch[0])} tokens. {OOM_HINT}")
            self.batch_tokens = len(batch[0]) * (len(batch) // 2)
        return [embeddings[context.identity] for context in contexts]

    def _embed(self, batch: Sequence[Context], span_of: dict[str, range], listener: Listener) -> dict[str, np.ndarray]:
        if len(batch[0].suffix) > CHUNK and can_read_in_chunks(self._model):
            hidden, cache = [self._read_in_chunks(context, listener) for context in batch], None
        else:
            _, hidden, cache = self.read(batch)
            listener.read(sum(map(len, batch)))
        embeddings = {}
        for row, (context, states) in enumerate(zip(batch, hidden, strict=True)):
            span = span_of[context.identity]
            embeddings[context.identity] = states[span.start : span.stop].float().mean(dim=0).cpu().double().numpy()
            if cache is not None and self._spare_bytes > 0 and not context.suffix:
                self._kept[context.prompt_identity] = known = _CachedPrefix.of_row(cache, row, states)
                self._spare_bytes -= known.nbytes
        return embeddings

    def read(
        self, batch: Sequence[Context], *, logits: int = 1, all_layers: bool = False
    ) -> tuple[ModelOutput, list[torch.Tensor], DynamicCache | None]:
        """Return the output, each context's final hidden states, and the cache if it is of use."""
        known = [self._cached_prefix(context) for context in batch]
        unread = [len(context) - (len(part.hidden) if part else 0) for context, part in zip(batch, known, strict=True)]
        # Every row reads as many columns, so a shorter one reads some of its known tokens where it would read padding.
        width = max(*unread, logits)
        taken = [max(len(context) - width, 0) for context in batch]
        cache = _cache_of(known, taken) if self._reuses else None
        position = width - len(batch[0].suffix) + batch[0].primer_index
        rows = [context.tokens for context in batch]
        with injected(self._model, position, primer_vectors(self._model, batch)):
            output, hidden = read_rows(self._model, batch, rows, cache, logits=logits, all_layers=all_layers)
        states = [
            torch.cat([part.hidden[:count], row]) if part and count else row[-len(context) :]
            for context, part, count, row in zip(batch, known, taken, hidden, strict=True)
        ]
        return output, states, cache

    def _read_in_chunks(self, context: Context, listener: Listener) -> torch.Tensor:
        """The final hidden states, on the host, of a context that ends with a long trace."""
        model = self._model
        hidden: list[torch.Tensor] = []
        cache = DynamicCache(config=model.config.get_text_config())  # Its sliding layers keep only their window.
        position, vectors = len(context.prompt) + context.primer_index, primer_vectors(model, [context])
        first_end = position + (0 if vectors is None else vectors.shape[1])
        for end in [*range(first_end, len(context), CHUNK), len(context)]:
            with injected(model, position, None if hidden else vectors):
                hidden.append(read_rows(model, [context], [context.tokens[:end]], cache)[1][0].cpu())
            listener.read(len(hidden[-1]))
        return torch.cat(hidden)

    def _cached_prefix(self, context: Context) -> _CachedPrefix | None:
        if self._is_kept(context):
            return self._kept.pop(context.prompt_identity)
        prefix = self._prefix_of(context)
        if prefix and prefix not in self._last_prefix:
            self._last_prefix = {}  # Freed first, to make room.
            cache = DynamicCache()
            _, hidden = read_rows(self._model, [Context(prefix)], [prefix], cache)
            self._last_prefix = {prefix: _CachedPrefix.of_row(cache, 0, hidden[0])}
        return self._last_prefix.get(prefix)

    def _is_kept(self, context: Context) -> bool:
        return context.primer is not None and context.prompt_identity in self._kept

    def _prefix_of(self, context: Context) -> Tokens:
        return () if context.load_images else self._prefixes.get(context.prompt, ())

    def _unread(self, context: Context) -> int:
        return len(context.suffix) if self._is_kept(context) else len(context) - len(self._prefix_of(context))

    def _has_room(self, batch: list[Context], context: Context) -> bool:
        if not can_share_batch(batch[0], context) or self._prefix_of(batch[0]) != self._prefix_of(context):
            return False
        unread = [self._unread(each) for each in (*batch, context)]
        if self._on_cpu and max(unread) * len(unread) > min(CPU_PADDING * sum(unread), CPU_PASS_TOKENS):
            return False
        return len(batch[0]) * len(unread) <= self.batch_tokens


def _distinct(contexts: Iterable[Context]) -> list[Context]:
    return list({context.identity: context for context in contexts}.values())


def _cache_of(known: Sequence[_CachedPrefix | None], taken: Sequence[int]) -> DynamicCache:
    """A left-padded cache that holds the first `taken` tokens of each row."""
    cache = DynamicCache()  # Without a config it keeps every position, in sliding layers too.
    rows = [(row, part, count) for row, (part, count) in enumerate(zip(known, taken, strict=True)) if part and count]
    for index, example in enumerate(rows[0][1].layers if rows else []):
        _, heads, _, size = example.shape
        keys_and_values = example.new_zeros(2, len(known), heads, max(taken), size)
        for row, part, count in rows:
            keys_and_values[:, row, :, -count:] = part.layers[index][:, :, :count]
        cache.update(keys_and_values[0], keys_and_values[1], index)
    return cache
