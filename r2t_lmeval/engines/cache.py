"""Finished work on disk, under keys that name all that determined it."""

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
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.delimiters import OPENER_TOKENS, Delimiters, opened_by
from r2t_lmeval.engines.progress import Progress
from r2t_lmeval.engines.protocol import Activity, Completion, Context, Engine, Listener, Request
from r2t_lmeval.errors import R2TError

logger = logging.getLogger(__name__)

TABLE = "r2t_v1"  # Beside lm-eval's own table, which is keyed by the prompt alone and so is never read.
LOCK_WAIT_SECONDS = 300


class Store:
    """An SQLite file. With no path, it keeps nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._unwritten: queue.SimpleQueue[tuple[str, object]] = queue.SimpleQueue()
        # A thread waits for the disk, so that decoding does not. It commits whatever has queued up in one go.
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        if path:
            _write_rows(path, [])

    @classmethod
    def for_rank(cls, prefix: Path, rank: int) -> "Store":
        """The file that `lm_eval --use_cache PREFIX` uses."""
        return cls(Path(f"{prefix}_rank{rank}.db"))

    @staticmethod
    def delete(prefix: Path) -> None:
        """Remove every process's file."""
        for path in prefix.parent.glob(f"{glob.escape(prefix.name)}_rank*.db"):
            path.unlink(missing_ok=True)

    def get(self, keys: Iterable[str]) -> dict[str, object]:
        """Look in the other ranks' files too, so that a run can continue on another number of processes.

        An entry that is damaged counts as missing, so it is made again and the others stay.
        """
        found: dict[str, object] = {}
        wanted, damaged = set(keys), set()
        for path in self._files():
            with _connect(path) as database:
                for key in wanted - found.keys():
                    try:
                        if row := database.execute(f"SELECT value FROM {TABLE} WHERE key = ?", (key,)).fetchone():
                            found[key] = json.loads(zlib.decompress(row[0]))
                    except (zlib.error, TypeError, ValueError):
                        damaged.add(key)
                    except sqlite3.DatabaseError as error:
                        if "no such table" in str(error):
                            break
                        if not _is_damage(error):
                            raise
                        damaged.add(key)
        if lost := damaged - found.keys():
            logger.info("The cache %s is damaged: up to %d entries will be made again.", self.path, len(lost))
        return found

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
            rows = [(key, zlib.compress(json.dumps(value).encode(), 1)) for key, value in entries]
            _write_rows(path, rows)

    def _files(self) -> list[Path]:
        """In one order for every process, so that all take the same copy of an entry that two of them made."""
        if self.path is None:
            return []
        pattern = re.sub(r"_rank\d+\.db$", "_rank[0-9]*.db", glob.escape(self.path.name))
        return sorted(self.path.parent.glob(pattern))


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


def completion_key(request: Request) -> str:
    """All that determines the generated tokens, apart from the model."""
    primer = request.context.primer
    return _key(request, primer.identity if primer else None)


def format_1_key(request: Request) -> str | None:
    """The key under which format 1 saved the same request, if it could express it.

    It named a primer by its rotation file and not by its vectors, and had one budget for the trace and the answer.
    """
    primer, rules = request.context.primer, request.rules
    if primer and primer.format_1_identity is None:
        return None
    rules = replace(rules, budget=min(rules.budget, rules.answer_budget or rules.budget), trace_budget=None)
    return _key(replace(request, rules=rules), primer.format_1_identity if primer else None)


def _key(request: Request, primer: str | None) -> str:
    context, rules, sampling = request.context, request.rules, request.sampling
    stop_rules = {
        "budget": rules.budget,
        "end_tokens": rules.end_tokens,
        "stop_strings": rules.stop_strings,
        "delimiters": {"opener": rules.delimiters.opener, "closer": rules.delimiters.closer},
        "thinking": rules.thinking,
        "block": rules.block,
    }
    if rules.trace_budget:
        stop_rules |= {"answer_budget": rules.answer_budget, "trace_budget": rules.trace_budget}
    return digest(
        digest(context.prompt_identity, context.suffix, primer, context.primer_index),
        stop_rules,
        {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
        },
        request.seed,
        request.extras,
    )


Item = TypeVar("Item", bound=Hashable)
SavedCompletion = dict[str, Any]


class CachedEngine:
    def __init__(self, engine: Engine, tokenizer: PreTrainedTokenizerBase) -> None:
        self.engine = engine
        self.store = Store()
        self.observer: Listener | None = None  # Shows the progress of a larger job, in place of each call's own bar.
        self._tokenizer = tokenizer

    @property
    def model_identity(self) -> str:
        return self._model_identities[0]

    def forget_model_identity(self) -> None:
        """The caller may have changed the weights since they were last read."""
        vars(self).pop("_model_identities", None)

    def find(self, keys: Mapping[Item, tuple[object, ...]]) -> dict[Item, Any]:
        """Return what is saved for this model under each item's key."""
        found: dict[Item, object] = {}
        for identity in self._model_identities if self.store.path else []:
            wanted = {item: digest(identity, *key) for item, key in keys.items() if item not in found}
            saved = self.store.get(wanted.values())
            found |= {item: saved[key] for item, key in wanted.items() if key in saved}
        return found

    def save(self, key: tuple[object, ...], value: object) -> None:
        if self.store.path:
            self.store.put(digest(self.model_identity, *key), value)

    def saved_completions(self, requests: Sequence[Request]) -> dict[Request, Completion]:
        if not self.store.path:
            return {}
        entries = self.find({request: ("completion", completion_key(request)) for request in requests})
        older_keys = {request: format_1_key(request) for request in requests if request not in entries}
        for request, entry in self.find({each: ("completion", key) for each, key in older_keys.items() if key}).items():
            # What ran out of a budget that the trace no longer shares would now go on.
            if entry["finish_reason"] == "stop" or not request.rules.trace_budget:
                entries[request] = entry
                self.save(("completion", completion_key(request)), entry)  # So that it now survives a renaming too.
        self.store.flush()
        return {request: _decode(entry) for request, entry in entries.items() if self._serves(entry, request)}

    def complete(self, requests: Sequence[Request], activity: Activity, *, quiet: bool) -> dict[Request, Completion]:
        """Generate and save. Requests that are bound to give the same tokens are generated once."""
        keys = {request: completion_key(request) for request in requests}
        distinct = list({key: request for request, key in keys.items()}.values())
        done: dict[str, Completion] = {}

        def deliver(request: Request, completion: Completion) -> None:
            done[keys[request]] = completion
            self.save(("completion", keys[request]), _encode(completion) | {"pooled": request.pool})

        if distinct:
            progress = Progress(len(distinct), deliver, hidden=quiet, observer=self.observer)
            try:
                with progress.bar:
                    self.engine.complete(distinct, progress, activity)
            finally:
                self.store.flush()
        return {request: done[key] for request, key in keys.items()}

    def embed_prompts(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """e_in is saved too, so that a resumed run gets the same rotation and primers to the last bit."""
        by_prompt = {context.prompt_identity: context for context in contexts}
        saved = self.find({prompt: ("e_in", prompt) for prompt in by_prompt})
        embeddings = {prompt: np.array(values) for prompt, values in saved.items()}
        missing = {prompt: context for prompt, context in by_prompt.items() if prompt not in saved}
        if missing:
            for prompt, embedding in zip(missing, self.engine.embed_prompts(list(missing.values())), strict=True):
                embeddings[prompt] = embedding
                self.save(("e_in", prompt), embedding.tolist())
            self.store.flush()
        return [embeddings[context.prompt_identity] for context in contexts]

    @cached_property
    def _model_identities(self) -> list[str]:
        held = self.engine.held_model()
        weights, config = held.weights.exact_identity()
        vocabulary = sorted(self._tokenizer.get_vocab().items()), self._tokenizer.all_special_ids
        return [digest(weights, config, vocabulary, variant) for variant in held.cache_variants]

    def _serves(self, entry: SavedCompletion, request: Request) -> bool:
        if request.pool and not entry["pooled"]:
            return False
        if "other_delimiters" in entry or request.rules.block == "open":
            return True
        # Format 1 took a trace in unexpected delimiters for an answer.
        opened = opened_by(str(self._tokenizer.decode(entry["tokens"][:OPENER_TOKENS])))
        return opened is None or opened.open_marker == request.rules.delimiters.open_marker


def _encode(completion: Completion) -> SavedCompletion:
    embedding, delimiters = completion.thinking_embedding, completion.other_delimiters
    return vars(completion) | {
        "thinking_embedding": None if embedding is None else embedding.tolist(),
        "other_delimiters": None if delimiters is None else asdict(delimiters),
    }


def _decode(entry: SavedCompletion) -> Completion:
    embedding, delimiters = entry["thinking_embedding"], entry.get("other_delimiters")
    return Completion(
        tokens=entry["tokens"],
        answer=entry["answer"],
        trace=entry["trace"],
        finish_reason=entry["finish_reason"],
        unclosed=entry["unclosed"],
        thinking_embedding=None if embedding is None else np.array(embedding),
        other_delimiters=None if delimiters is None else Delimiters(**delimiters),
    )
