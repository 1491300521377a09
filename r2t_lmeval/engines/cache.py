"""Caches samples and prompt embeddings in SQLite, under keys that name all that determined them."""

import glob
import json
import logging
import queue
import re
import sqlite3
import uuid
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from r2t_lmeval import legacy
from r2t_lmeval.digest import digest
from r2t_lmeval.engines.identity import ModelInfo
from r2t_lmeval.engines.protocol import Request
from r2t_lmeval.errors import R2TError

logger = logging.getLogger(__name__)

Key = tuple[object, ...]

TABLE = "r2t_v2"  # Beside lm-eval's own table, which is keyed by the prompt alone and so is never read.
TABLES = (TABLE, legacy.CACHE_TABLE)
LOCK_WAIT_SECONDS = 300
# Under these generation arguments, as under none, a token depends only on the tokens before it.
CONTINUABLE_EXTRAS = {"repetition_penalty", "suppress_tokens"}


@dataclass(frozen=True)
class Sample:
    """As much of a request's sequence as was ever generated. Any budget or stop string may cut it, or continue it."""

    tokens: list[int]
    thinking_embedding: np.ndarray | None = None


def is_continuable(request: Request) -> bool:
    return request.extras.keys() <= CONTINUABLE_EXTRAS


def sample_key(request: Request) -> str:
    """All that determines a sample but the model. It lists its parts, so that a new field elsewhere changes no key."""
    rules, sampling = request.rules, request.sampling
    trace = rules.delimiters.opener, rules.delimiters.closer, rules.thinking, rules.block  # e_th depends on these.
    ending = rules.budget, rules.answer_budget, rules.stop_strings, rules.pause_after, rules.pause_at_closer
    return digest(
        request.context.identity,
        request.written,
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
        request.seed,
        request.extras,
        rules.end_tokens,
        trace,
        None if is_continuable(request) else ending,
    )


class Store:
    """An SQLite file of JSON values. With no path, it keeps nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.lenders: list[Path] = []  # Other runs' files. What is found only there is copied into this one.
        self._unwritten: queue.SimpleQueue[tuple[str, object]] = queue.SimpleQueue()
        # A thread waits for the disk, so that decoding does not. It commits whatever has queued up in one go.
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        if path:
            _write_rows(path, [])

    @classmethod
    def for_rank(cls, prefix: Path, rank: int) -> Store:
        """The file that `lm_eval --use_cache PREFIX` uses."""
        return cls(Path(f"{prefix}_rank{rank}.db"))

    @staticmethod
    def delete(prefix: Path) -> None:
        """Remove every process's file."""
        for path in prefix.parent.glob(f"{glob.escape(prefix.name)}_rank*.db"):
            path.unlink(missing_ok=True)

    def get(self, keys: Iterable[str], tables: Sequence[str] = TABLES) -> dict[str, Any]:
        """Return what is saved under the keys. Of two copies of a sample, that is the longer.

        An entry that is damaged counts as missing, so it is made again and the others stay.
        """
        found: dict[str, Any] = {}
        wanted, damaged = set(keys), set[str]()
        for path in self._files():
            for key, value in _read_rows(path, tables, wanted, damaged):
                if key not in found or _length(value) > _length(found[key]):
                    found[key] = value
                    if path in self.lenders and path != self.path:
                        self.put(key, value)
        self.flush()
        if lost := damaged - found.keys():
            logger.info("The cache %s is damaged: up to %d entries will be made again.", self.path, len(lost))
        return found

    def legacy_keys(self) -> set[str]:
        keys: set[str] = set()
        for path in self._files():
            with _connect(path) as database, suppress(sqlite3.DatabaseError):
                keys.update(key for (key,) in database.execute(f"SELECT key FROM {legacy.CACHE_TABLE}"))
        return keys

    def put(self, key: str, value: object) -> None:
        """Queue a JSON value for writing. Raises if an earlier write failed."""
        if self.path:
            self._unwritten.put((key, value))
            self._writes.append(self._writer.submit(self._write, self.path))
            while self._writes and self._writes[0].done():
                self._writes.pop(0).result()

    def setdefault(self, key: str, value: str) -> str:
        """Return what is saved under `key`, saving `value` there if nothing is."""
        if key not in self.get([key]):
            self.put(key, value)
            self.flush()
        return str(self.get([key])[key])

    def flush(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def _write(self, path: Path) -> None:
        entries = [self._unwritten.get() for _ in range(self._unwritten.qsize())]
        if entries:
            _write_rows(path, [(key, zlib.compress(json.dumps(value).encode(), 1)) for key, value in entries])

    def _files(self) -> list[Path]:
        """Every rank's, so that a run can continue on another number of processes. All take them in one order."""
        if self.path is None:
            return []
        pattern = re.sub(r"_rank\d+\.db$", "_rank[0-9]*.db", glob.escape(self.path.name))
        own = sorted(self.path.parent.glob(pattern))
        return own + [path for path in self.lenders if path not in own and path.exists()]


class Cache:
    """One model's entries in a store."""

    def __init__(self, store: Store, model: ModelInfo, tokenizer: PreTrainedTokenizerBase) -> None:
        self.store = store
        self._model = model
        self._tokenizer = tokenizer

    @cached_property
    def model_keys(self) -> list[str]:
        """The model's own key, and then any others that earlier releases gave it. None where nothing is kept."""
        if not self.store.path:
            return []
        if self._model.custom_code:
            logger.warning(
                "%s changes what this model computes in ways that cannot be identified, so no cache is used.",
                self._model.custom_code,
            )
        return self._model.cache_keys((sorted(self._tokenizer.get_vocab().items()), self._tokenizer.all_special_ids))

    def find[Item: Hashable](self, keys: Mapping[Item, Key]) -> dict[Item, Any]:
        """Return what is saved under each item's key."""
        found: dict[Item, Any] = {}
        for model_key in self.model_keys:
            wanted = {item: digest(model_key, *key) for item, key in keys.items() if item not in found}
            # In today's table, any other key is another model's, such as this one's in another dtype.
            saved = self.store.get(wanted.values(), TABLES if model_key == self.model_keys[0] else [legacy.CACHE_TABLE])
            found |= {item: saved[key] for item, key in wanted.items() if key in saved}
        return found

    def save(self, key: Key, value: object) -> None:
        if self.model_keys:
            self.store.put(digest(self.model_keys[0], *key), value)

    def find_samples(self, requests: Sequence[Request]) -> dict[Request, Sample]:
        if not self.model_keys:
            return {}
        entries = self.find({request: ("sample", sample_key(request)) for request in requests})
        samples = {request: _sample(entry) for request, entry in entries.items()}
        missing = [request for request in requests if request not in samples and not request.written]
        for request, sample in self._find_legacy_samples(missing).items():
            samples[request] = sample
            self.save_sample(request, sample)
        self.store.flush()
        return samples

    def save_sample(self, request: Request, sample: Sample) -> None:
        if self.model_keys:
            embedding = None if sample.thinking_embedding is None else sample.thinking_embedding.tolist()
            self.save(("sample", sample_key(request)), {"tokens": sample.tokens, "thinking_embedding": embedding})

    @cached_property
    def _legacy_search(self) -> legacy.SampleSearch:
        return legacy.SampleSearch()

    def _find_legacy_samples(self, requests: Sequence[Request]) -> dict[Request, Sample]:
        stored = self.store.legacy_keys() if requests else set()
        keys = {}
        for request in requests if stored else []:
            context, primer = request.context, request.context.primer
            old = legacy.CachedRequest(
                context=(context.prompt_identity, context.suffix, context.primer_index),
                length=len(context),
                primer_names=[primer.identity, *filter(None, [primer.legacy_name()])] if primer else [None],
                rules=asdict(request.rules),
                rest=(asdict(request.sampling), request.seed, request.extras),
                any_budget=is_continuable(request),
            )
            keys[request] = self._legacy_search.find(old, self.model_keys, stored)
        entries = self.store.get(key for found in keys.values() for key in found)
        copies = {request: [entries[key] for key in found if key in entries] for request, found in keys.items()}
        return {request: _sample(max(each, key=_length)) for request, each in copies.items() if each}


def _sample(entry: dict[str, Any]) -> Sample:
    embedding = entry["thinking_embedding"]
    return Sample(entry["tokens"], None if embedding is None else np.array(embedding))


def _length(value: object) -> int:
    """How much work an entry holds, if it is a sample."""
    if not isinstance(value, dict) or "tokens" not in value:
        return 0
    return len(value["tokens"]) + (value["thinking_embedding"] is not None)


def _read_rows(path: Path, tables: Sequence[str], keys: set[str], damaged: set[str]) -> list[tuple[str, Any]]:
    """The entries that a file has for `keys`. Those that cannot be read are added to `damaged`."""
    rows = []
    with _connect(path) as database:
        for table in tables:
            for key in keys:
                try:
                    if row := database.execute(f"SELECT value FROM {table} WHERE key = ?", (key,)).fetchone():
                        rows.append((key, json.loads(zlib.decompress(row[0]))))
                except zlib.error, TypeError, ValueError:
                    damaged.add(key)
                except sqlite3.DatabaseError as error:
                    if "no such table" in str(error):
                        break
                    if not _is_damage(error):
                        raise
                    damaged.add(key)
    return rows


def _write_rows(path: Path, rows: list[tuple[str, bytes]]) -> None:
    """A file too damaged to be written is renamed to a name under which what is left of it is still read."""
    with _connect(path) as database:
        try:
            _insert(database, rows)
            return
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
            database.rollback()
    path.rename(path.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}.db"))
    with _connect(path) as database:
        _insert(database, rows)


def _insert(database: sqlite3.Connection, rows: list[tuple[str, bytes]]) -> None:
    database.execute(f"CREATE TABLE IF NOT EXISTS {TABLE} (key TEXT PRIMARY KEY, value BLOB)")
    database.executemany(f"REPLACE INTO {TABLE} VALUES (?, ?)", rows)


def _is_damage(error: sqlite3.DatabaseError) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_CORRUPT")


@contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS)) as database, database:
            yield database
    except (sqlite3.Error, OSError) as error:
        cure = "Free some space or fix the permissions"
        if getattr(error, "sqlite_errorname", "") == "SQLITE_NOTADB":
            cure = "That one file is no cache. Move it away"
        raise R2TError(
            f"Cannot use the cache {path}: {error}. {cure}, and run the same command again: it continues from what "
            "was saved."
        ) from error
