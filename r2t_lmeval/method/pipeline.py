"""The way from prompts to completions. The lm-eval models, the Python calls, the fit and the probe all take it."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from tqdm import tqdm

from r2t_lmeval.engines.cache import Cache, Sample, Store, is_continuable, sample_key
from r2t_lmeval.engines.protocol import Activity, Completion, Context, Engine, Listener, ProbeScore, Request
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.prompt import Chat, Prompt, RequestBuilder

Completions = dict[Request, Completion]
Samples = Mapping[Request, Sample]

_locks: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()


def lock_for(model: object) -> threading.RLock:
    """An engine hooks into its model while it runs, so only one thread may use a model at a time."""
    return _locks.setdefault(model, threading.RLock())


class Pipeline:
    """One model, with its engine and its cache."""

    def __init__(self, engine: Engine, chat: Chat, context_length: int) -> None:
        self.engine = engine
        self.chat = chat
        self.model = engine.model_info()
        self.cache = Cache(Store(), self.model, chat.tokenizer)
        self.vocabulary = Vocabulary(chat.tokenizer)
        self.quiet = False  # Whether to hide the progress bars.
        self.observer: Listener | None = None  # Shows the progress of a larger job, in place of those bars.
        self.context_length = context_length
        self._title = "Generating"
        self._lock = lock_for(self.model.model)

    def use_store(self, store: Store) -> None:
        self.cache = Cache(store, self.model, self.chat.tokenizer)

    def refresh(self) -> None:
        """Take note of whatever the caller has done to the model since it was last used."""
        with self._lock:
            if (model := self.engine.model_info()) is not self.model:
                self.model = model
                self.use_store(self.cache.store)

    def for_probing(self) -> Pipeline:
        """The same engine, with no cache and a bar of its own: what the probe writes is no part of a run."""
        pipeline = copy(self)
        pipeline.use_store(Store())
        pipeline.observer, pipeline._title = None, "Probing"
        return pipeline

    def builder(self, method: Method) -> RequestBuilder:
        return RequestBuilder(method, self.model, self.chat, self.context_length, self._mix_tokens)

    def embed(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """e_in (Eq. 1). It is cached too, so that a resumed run gets the same rotation and primers to the last bit."""
        by_prompt = {context.prompt_identity: context for context in contexts}
        saved = self.cache.find({name: ("e_in", name) for name in by_prompt})
        embeddings = {name: np.array(values) for name, values in saved.items()}
        missing = {name: (context, range(len(context))) for name, context in by_prompt.items() if name not in saved}
        for name, embedding in zip(missing, self._pool(list(missing.values())), strict=True):
            embeddings[name] = embedding
            self.cache.save(("e_in", name), embedding.tolist())
        self.cache.store.flush()
        return [embeddings[context.prompt_identity] for context in contexts]

    def requests(self, builder: RequestBuilder, prompts: Sequence[Prompt], seed: int) -> list[list[Request]]:
        """Each prompt's requests, one per sample. Every prompt is checked before the model reads any."""
        bare = [builder.bare_context(prompt) for prompt in prompts]
        embeddings = self.embed(bare) if builder.spec.has_vectors else [None] * len(prompts)
        return [builder.requests(*each, seed) for each in zip(prompts, bare, embeddings, strict=True)]

    def complete(
        self,
        builder: RequestBuilder,
        requests: Sequence[Request],
        activity: Activity | None = None,
        *,
        only_saved: bool = False,
    ) -> Completions:
        """Complete the requests. With `only_saved`, those that the cache cannot finish are left out."""
        finished: Completions = {}
        stages = {request: request for request in requests}
        waits_left, forced = builder.spec.waits, set()
        while stages:
            results = self._run(list(stages.values()), activity or Activity(), only_saved)
            paused = {}
            for request, stage in stages.items():
                completion = results.get(stage)
                if completion and completion.finish_reason == "pause":
                    paused[request] = builder.resumed(stage, completion, waits_left)
                    if completion.closer_index is None:
                        forced.add(request)
                elif completion:
                    is_closed = completion.closer_index is not None  # The budget may have left no room for that.
                    finished[request] = replace(completion, forced=request in forced and is_closed)
            stages, waits_left = paused, waits_left - 1
        return finished

    def score(self, contexts: Sequence[Context], continuations: Sequence[Sequence[int]]) -> list[ProbeScore]:
        with self._lock, self._progress(self._title) as progress:
            return self.engine.score(contexts, continuations, progress) if contexts else []

    def _mix_tokens(self, hidden: np.ndarray) -> np.ndarray:
        """The soft primer. It is cached, since another device would round it otherwise, and then find no samples."""
        key = "soft", hidden.astype(np.float32).tobytes()
        if saved := self.cache.find({key: key}):
            return np.array(saved[key])
        vector = self.model.mix_tokens(hidden)
        self.cache.save(key, vector.tolist())
        return vector

    def _run(self, requests: Sequence[Request], activity: Activity, only_saved: bool) -> Completions:
        """Take each request to its end or its next pause, and generate only the tokens that the cache lacks."""
        samples = self.cache.find_samples(requests)
        saved = {request: done for request in requests if (done := self._replay(request, samples.get(request)))}
        if only_saved:
            return {request: done for request, done in saved.items() if not _lacks_embedding(done)}
        results = saved | self._generate([request for request in requests if request not in saved], samples, activity)
        unpooled = {request: done for request, done in results.items() if _lacks_embedding(done)}
        return results | self._pool_traces(unpooled, samples)

    def _replay(self, request: Request, sample: Sample | None) -> Completion | None:
        """The request's stop rules applied to tokens that it has already, if these reach its end."""
        if not sample and not request.written:
            return None
        state = SequenceState(replace(request, written=tuple(sample.tokens)) if sample else request, self.vocabulary)
        if not state.finish_reason and (is_continuable(request) or not sample):
            return None
        completion = state.completion()
        if sample and completion.thinking_span:
            return replace(completion, thinking_embedding=sample.thinking_embedding)
        return completion

    def _generate(self, requests: Sequence[Request], samples: Samples, activity: Activity) -> Completions:
        """Continue the requests from their `samples`, and save each as soon as it is finished."""
        alike: dict[object, list[Request]] = {}  # Those that are bound to give the same tokens are generated once.
        for request in requests:
            alike.setdefault((sample_key(request), request.rules, request.pool), []).append(request)
        groups = {}
        for first, *others in alike.values():
            continued = replace(first, written=tuple(samples[first].tokens)) if first in samples else first
            groups[continued] = [first, *others]
        results: Completions = {}

        def deliver(continued: Request, completion: Completion) -> None:
            group = groups[continued]
            if (earlier := samples.get(group[0])) and earlier.thinking_embedding is not None:
                completion = replace(completion, thinking_embedding=earlier.thinking_embedding)
            self.cache.save_sample(group[0], Sample(completion.tokens, completion.thinking_embedding))
            activity.generated_tokens += len(completion.tokens) - len(continued.written)
            results.update(dict.fromkeys(group, completion))

        if groups:
            with self._lock, self._progress(self._title, len(groups), deliver) as progress:
                try:
                    self.engine.complete(list(groups), progress, activity)
                finally:
                    self.cache.store.flush()
        return results

    def _pool_traces(self, completions: Completions, samples: Samples) -> Completions:
        """e_th (Eq. 2) in a second pass, for traces that were not pooled as they were written."""
        spans = []
        for request, completion in completions.items():
            span, offset = completion.thinking_span, len(request.context)
            assert span is not None
            context = request.context.followed_by(completion.tokens[: span.stop])
            spans.append((context, range(offset + span.start, offset + span.stop)))
        pooled = {}
        for (request, completion), embedding in zip(completions.items(), self._pool(spans), strict=True):
            pooled[request] = replace(completion, thinking_embedding=embedding)
            saved = samples[request].tokens if request in samples else []  # A lower budget may have cut these.
            self.cache.save_sample(request, Sample(max(saved, completion.tokens, key=len), embedding))
        self.cache.store.flush()
        return pooled

    def _pool(self, spans: Sequence[tuple[Context, range]]) -> list[np.ndarray]:
        if not spans:
            return []
        with self._lock, self._progress("Embedding") as progress:
            return self.engine.embed([context for context, _ in spans], [span for _, span in spans], progress)

    def _progress(
        self, title: str, requests: int = 0, deliver: Callable[[Request, Completion], None] = lambda *_: None
    ) -> Progress:
        return Progress(title, requests, deliver, hidden=self.quiet, observer=self.observer)


def _lacks_embedding(completion: Completion) -> bool:
    return completion.thinking_span is not None and completion.thinking_embedding is None


class Progress(Listener):
    """A job's progress bar. It counts the tokens that are generated or, in a job that only reads, those read."""

    def __init__(
        self,
        title: str,
        requests: int,
        deliver: Callable[[Request, Completion], None],
        *,
        hidden: bool,
        observer: Listener | None = None,
    ) -> None:
        self.title = title
        self._deliver = deliver
        self._observer = observer or Listener()
        self._status = {"requests left": requests, "tokens read": 0} if requests else {}
        self._bar = tqdm(
            desc=title,
            unit="tok",
            unit_scale=True,
            postfix=self._postfix(),
            delay=0 if requests else 1,
            miniters=0,
            mininterval=0.1 if sys.stderr.isatty() else 10,
            disable=hidden or observer is not None,
        )

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def read(self, tokens: int) -> None:
        if self._status:
            self._note("tokens read", tokens)
        self._bar.update(0 if self._status else tokens)
        self._observer.read(tokens)

    def advance(self, tokens: int) -> None:
        self._bar.update(tokens)
        self._observer.advance(tokens)

    def finish(self, request: Request, completion: Completion) -> None:
        self._deliver(request, completion)
        self._observer.finish(request, completion)
        self._note("requests left", -1)

    def _note(self, name: str, change: int) -> None:
        self._status[name] += change
        self._bar.set_postfix(self._postfix(), refresh=False)

    def _postfix(self) -> dict[str, str]:
        return {name: str(count) for name, count in self._status.items()}
