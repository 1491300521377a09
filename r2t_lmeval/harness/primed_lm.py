"""What our lm-eval models share, whatever their engine: prompts, leave-one-out, the cache and the record."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import date
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook, TemplateLM
from lm_eval.api.task import Task
from transformers import GenerationConfig, PreTrainedTokenizerBase, ProcessorMixin

from r2t_lmeval.engines.cache import CachedEngine, Store, completion_key
from r2t_lmeval.engines.protocol import Engine, Request
from r2t_lmeval.engines.settings import budget_in
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness import patches
from r2t_lmeval.harness.messages import Conversation, Response
from r2t_lmeval.harness.origins import questions_of
from r2t_lmeval.harness.prompts import PromptBuilder
from r2t_lmeval.harness.tally import RunRecord
from r2t_lmeval.harness.task import R2TTask
from r2t_lmeval.harness.task_checks import check_task
from r2t_lmeval.method.chat import tells_the_date
from r2t_lmeval.method.method import Method
from r2t_lmeval.method.probe import ProbeResult, run_probe, shortened
from r2t_lmeval.method.prompt import Prompt, RequestBuilder

logger = logging.getLogger(__name__)

LONG_RUN_TOKENS = 100_000  # A primed run that may generate this many is probed first.


class PrimedLM(TemplateLM):
    """Goes before a stock model among a class's bases. That class loads the model, and then calls `start`."""

    MULTIMODAL = False
    tokenizer: PreTrainedTokenizerBase
    think_end_token: str | int | None
    add_bos_token: bool | None
    max_length: int
    max_gen_toks: int
    load_processor: Callable[[], ProcessorMixin | None]

    @property
    def generation_config(self) -> GenerationConfig:
        """The checkpoint's."""
        raise NotImplementedError

    def start(self, engine: Engine, method: Method, template_args: Mapping[str, object]) -> None:
        self.cached = CachedEngine(engine, self.tokenizer)
        held = engine.held_model()
        self.weights = held.weights
        self._template_args = dict(template_args)
        self._cache_date: date | None = None
        self._typed_budgets: dict[str, object] = {}
        logger.info("%s runs on %s, in %s.", self.weights.name, held.device, held.arithmetic)
        self.configure(method)

    def configure(self, method: Method) -> None:
        """Change the rotation, mode or primer without loading the model again."""
        self.method = method.dated(self._cache_date)
        self.builder = self._composer_for(self.method)
        self.chat_template_args = self.builder.chat.template_args
        self.record = RunRecord()
        given = self.think_end_token
        end = str(self.tokenizer.decode([given])) if isinstance(given, int) else given
        if end and end.strip() != self.builder.delimiters.close_marker:
            raise R2TError(
                f"think_end_token={end!r} is not this run's closing delimiter, {self.builder.delimiters.closer!r}. "
                "Drop it, and name other delimiters with think_open and think_close."
            )

    def use_store(self, store: Store) -> None:
        """A template that shows the date keeps that of the store's first use, or a run could not resume next day."""
        self.cached.store = store
        if store.path and tells_the_date(self.tokenizer.chat_template):
            self._cache_date = date.fromisoformat(store.setdefault("chat_date", date.today().isoformat()))
            self.configure(self.method)

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        self.use_store(Store(None if cache_hook.dbdict is None else patches.bypass_stock_cache(cache_hook.dbdict)))

    def begin_run(self, tasks: Mapping[str, Task], apply_chat_template: bool) -> None:
        """Take note of the tasks, and refuse what only they show, before any request is made."""
        self.record = RunRecord()
        self.cached.forget_model_identity()
        self._typed_budgets = {}
        priming = self.builder.priming
        for name, task in tasks.items():
            allows_prefix = apply_chat_template and not priming
            check_task(name, task, model=self.weights.name, takes_images=self.MULTIMODAL, allows_prefix=allows_prefix)
            if task.OUTPUT_TYPE != "generate_until":
                continue
            if not isinstance(task, R2TTask):
                self._typed_budgets[task.task_name] = budget_in(patches.cli_gen_kwargs(task))
            if priming:
                priming.prepare(questions_of(task))

    def end_run(self) -> None:
        self.record.merge((self.gather_object(self.record) or [])[1:])
        if self.rank == 0:
            self.record.log(self.builder)

    def run_info(self) -> dict[str, object]:
        """What `get_model_info` adds to the results."""
        summary = self.record.summary(self.builder, self.cached.engine.held_model(), torch.initial_seed())
        return {"model_weights": self.weights.sample_digest(), "r2t": summary}

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if self.tokenizer.chat_template:
            text = super().apply_chat_template(chat_history, add_generation_prompt)
        else:
            text = self.builder.chat.render(chat_history, add_generation_prompt=add_generation_prompt)
        return Conversation.of(text, chat_history, add_generation_prompt)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False, *, pool: bool = False) -> list[str]:
        """With `pool`, each response's completion holds e_th."""
        built = self._builder().build(requests)
        prompts = [prompt for prompt, _ in built]
        samples = [[replace(request, pool=pool) for request in group] for group in self._compose(prompts)]
        wanted = [request for group in samples for request in group]
        completions = self.cached.saved_completions(wanted)
        self.record.counts["cached"] += len(completions)
        missing = [request for request in wanted if request not in completions]
        if self.builder.priming and self.rank == 0 and sum(each.rules.budget for each in missing) >= LONG_RUN_TOKENS:
            self._probe_own_method(prompts)
        completions |= self.cached.complete(missing, self.record.activity, quiet=disable_tqdm or self.rank != 0)

        responses: dict[int, str] = {}
        for (prompt, indices), group in zip(built, samples, strict=True):
            task, primed = str(requests[indices[0]].task_name), self.builder.priming is not None
            for request in group:
                self.record.add(task, prompt.settings, request, completions[request], primed=primed)
            answers = [Response.of(completions[each], prompt.text, strip=bool(self.think_end_token)) for each in group]
            responses.update(zip(indices, cycle(answers)))
        return [responses[index] for index in range(len(requests))]

    def compose(self, instances: Sequence[Instance]) -> list[Request]:
        """The requests that `generate_until` would make: each distinct instance's samples in turn."""
        return [request for group in self._compose(self._prompts(instances)) for request in group]

    def embed_prompts(self, instances: Sequence[Instance]) -> np.ndarray:
        """e_in of each distinct instance, [N, D]."""
        contexts = [self.builder.bare_context(prompt) for prompt in self._prompts(instances)]
        return np.stack(self.cached.embed_prompts(contexts))

    def probe(
        self,
        tasks: Sequence[Task],
        instances: Sequence[Instance],
        methods: Mapping[str, Method],
        *,
        only_saved: bool = False,
    ) -> dict[str, ProbeResult]:
        """Try primed `methods` of one mode on the first few `instances`, which come from `tasks`.

        With `only_saved`, nothing is generated, and the methods that were never tried are left out.
        """
        composers = {name: self._composer_for(method.dated(self._cache_date)) for name, method in methods.items()}
        for composer in composers.values():
            assert composer.priming is not None
            for task in tasks:
                composer.priming.prepare(questions_of(task))
        builder = replace(self._builder(), builder=next(iter(composers.values())))
        return self._probe(composers, [prompt for prompt, _ in builder.build(instances)], only_saved)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if any(len(request.args) > 2 for request in requests):
            raise R2TError("Images are taken in generation tasks only. Run this task with --model hf-multimodal.")
        scores = self._score("loglikelihood", super().loglikelihood, requests, disable_tqdm)
        return [(likelihood, is_greedy) for likelihood, is_greedy in scores]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        return self._score("loglikelihood_rolling", super().loglikelihood_rolling, requests, disable_tqdm)

    def _composer_for(self, method: Method) -> RequestBuilder:
        return RequestBuilder.create(
            method,
            self.weights,
            self.tokenizer,
            self.max_length,
            self._template_args,
            load_processor=self.load_processor,
            add_bos=self.add_bos_token,
        )

    def _builder(self) -> PromptBuilder:
        return PromptBuilder(
            builder=self.builder,
            generation_config=self.generation_config,
            default_budget=self.max_gen_toks,
            model_name=self.weights.name,
            takes_images=self.MULTIMODAL,
            is_padded=self.world_size > 1,
            typed_budgets=self._typed_budgets,
        )

    def _prompts(self, instances: Sequence[Instance]) -> list[Prompt]:
        return [prompt for prompt, _ in self._builder().build(instances)]

    def _compose(self, prompts: Sequence[Prompt]) -> list[list[Request]]:
        return self.builder.compose(prompts, self.cached.embed_prompts, torch.initial_seed())  # lm-eval's --seed.

    def _probe(
        self, composers: Mapping[str, RequestBuilder], prompts: Sequence[Prompt], only_saved: bool = False
    ) -> dict[str, ProbeResult]:
        prompts, seed = shortened(prompts), torch.initial_seed()
        first = next(iter(composers.values()))
        embeddings = self.cached.embed_prompts([first.bare_context(prompt) for prompt in prompts])
        keys: dict[str, tuple[object, ...]] = {}
        for name, composer in composers.items():
            requests = composer.compose(prompts, lambda _: embeddings, seed)
            keys[name] = "probe", [completion_key(request) for (request,) in requests]
        results = {name: ProbeResult(**saved) for name, saved in self.cached.find(keys).items()}
        missing = {name: composer for name, composer in composers.items() if name not in results}
        if missing and not only_saved:
            for name, result in run_probe(self.cached.engine, missing, prompts, embeddings, seed).items():
                results[name] = result
                self.cached.save(keys[name], asdict(result))
            self.cached.store.flush()
        return {name: results[name] for name in composers if name in results}

    def _probe_own_method(self, prompts: Sequence[Prompt]) -> None:
        self.record.probe = result = self._probe({"": self.builder}, prompts)[""]
        if result.derailed:
            logger.warning(
                "The probe found that this primer derails the model, which begins %r. The run goes ahead, and will "
                "probably use its whole budget to score nothing. `r2t probe` compares it with the controls.",
                result.first_words[0],
            )
        else:
            logger.info("The probe found the model fluent, and %s.", "thinking" if result.thinks else "not thinking")

    def _score(self, kind: str, stock: Callable[..., list[Any]], requests: list[Instance], quiet: bool) -> list[Any]:
        """Stock's log-likelihoods, unprimed, through our own cache entries."""
        options = self.max_length, self.add_bos_token, self.prefix_token_id, getattr(self, "softmax_dtype", None)
        scores: dict[int, object] = {}
        if self.world_size == 1:  # Processes must all score as many requests, or stock's collective calls hang.
            scores = self.cached.find({index: (kind, options, each.args) for index, each in enumerate(requests)})
        self.record.counts.update({"unprimed": len(requests), "cached": len(scores)})
        missing = [index for index in range(len(requests)) if index not in scores]

        def save(_kind: str, arguments: tuple[str, ...], score: object) -> None:
            self.cached.save((kind, options, arguments), score)

        self.cache_hook = SimpleNamespace(add_partial=save)
        try:
            if missing:
                scores.update(zip(missing, stock([requests[index] for index in missing], quiet), strict=True))
        finally:
            self.cached.store.flush()
        return [scores[index] for index in range(len(requests))]
