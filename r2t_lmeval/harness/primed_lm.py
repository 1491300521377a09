"""What our lm-eval models share, whatever their engine: requests go through a `Pipeline`, and are recorded."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import date
from functools import cache, partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook, TemplateLM
from lm_eval.api.task import Task
from lm_eval.utils import hash_string
from transformers import GenerationConfig, PreTrainedTokenizerBase, ProcessorMixin

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.cache import Store
from r2t_lmeval.engines.protocol import Engine, Request
from r2t_lmeval.engines.settings import BUDGET_NAMES, MAX_TRACE_TOKENS, Settings, budget_in, resolve_settings
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness import patches
from r2t_lmeval.harness.answers import Generation, Response, describe_generation
from r2t_lmeval.harness.patches import Arguments, Evaluate, Results, Run
from r2t_lmeval.harness.prompts import Conversation, check_task, media_refusal, occurrences, prompt_of, questions_of
from r2t_lmeval.harness.record import RunRecord, Tally
from r2t_lmeval.harness.task import R2TTask
from r2t_lmeval.method.pipeline import Pipeline
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.probe import ProbeResult, run_probe
from r2t_lmeval.method.prompt import Chat, Prompt, RequestBuilder, tells_the_date

logger = logging.getLogger(__name__)

LONG_RUN_TOKENS = 100_000  # A primed run that may generate this many is probed first.
RESUME = ".resume-"
# Of `evaluate`: with the model, the method and the tasks, these determine a run's requests.
REQUEST_ARGUMENTS = ("limit", "samples", "system_instruction", "apply_chat_template", "fewshot_as_multiturn")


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
        chat = Chat(self.tokenizer, dict(template_args), cache(self.load_processor), self.add_bos_token)
        self.pipeline = Pipeline(engine, chat, self.max_length)
        self._cache_date: date | None = None
        self._cli_budgets: dict[str, object] = {}  # For the run's stock tasks: that of --gen_kwargs, or None.
        model = self.pipeline.model
        logger.info("%s runs on %s, in %s.", model.name, model.device, model.compute_dtype)
        self.configure(method)

    def configure(self, method: Method) -> None:
        """Change the rotation, mode or primer without loading the model again."""
        self.method = method
        self.builder = self._builder_for(method)
        self.chat_template_args = dict(self.builder.chat.template_args)
        self.tally = Tally()
        given = self.think_end_token
        end = str(self.tokenizer.decode([given])) if isinstance(given, int) else given
        if end and end.strip() != self.builder.delimiters.close_marker:
            raise R2TError(
                f"think_end_token={end!r} is not this run's closing delimiter, {self.builder.delimiters.closer!r}. "
                "Drop it, and name other delimiters with think_open and think_close."
            )

    def use_store(self, store: Store) -> None:
        """A template that shows the date keeps that of the store's first use, or a run could not resume next day."""
        self.pipeline.use_store(store)
        if store.path and tells_the_date(self.tokenizer.chat_template):
            self._cache_date = date.fromisoformat(store.setdefault("chat_date", date.today().isoformat()))
            self.configure(self.method)

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        self.pipeline.use_store(
            Store(None if cache_hook.dbdict is None else patches.bypass_stock_cache(cache_hook.dbdict))
        )

    def evaluate(self, stock: Evaluate, arguments: Arguments, tasks: Mapping[str, Task], run: Run) -> Results:
        """lm-eval's `evaluate` of this model, which `patches` sends here."""
        with self._resumable(arguments, tasks, run):
            self.begin_run(tasks, bool(arguments.get("apply_chat_template")), arguments.get("system_instruction"))
            results = stock(**arguments | {"cache_requests": False})  # Its entries would replay old prompts.
            self.tally.merge((self.gather_object(self.tally) or [])[1:])
        if results is None:
            return None
        self._record().log()
        for name, samples in results.get("samples", {}).items():
            for sample in samples:
                _complete_sample(sample, tasks[name].config.repeats)
        if self.builder.spec.treatment():
            _label_unprimed(results, {name for name, task in tasks.items() if task.OUTPUT_TYPE != "generate_until"})
        return results

    def begin_run(
        self, tasks: Mapping[str, Task], apply_chat_template: bool, system_instruction: object = None
    ) -> None:
        """Take note of the tasks, and refuse what only they show, before any request is made."""
        self.pipeline.refresh()
        _ = self.pipeline.model.identity  # Now, since the first pass may lay quantised weights out anew.
        self.use_store(self.pipeline.cache.store)
        self.configure(self.method)
        if system_instruction and apply_chat_template:
            self.builder.chat.check_keeps_system_message()
        self._cli_budgets = {}
        for name, task in tasks.items():
            check_task(name, task, model=self.pipeline.model.name, takes_images=self.MULTIMODAL, spec=self.builder.spec)
            if task.OUTPUT_TYPE != "generate_until":
                continue
            if task.config.gen_prefix and not apply_chat_template:
                raise R2TError(f"{name} begins the assistant's answer (gen_prefix). Add --apply_chat_template for it.")
            if not isinstance(task, R2TTask):
                self._cli_budgets[task.task_name] = budget_in(patches.cli_gen_kwargs(task))
            if self.method.rotation:
                self.builder.priming.prepare(questions_of(task))

    def run_info(self) -> dict[str, object]:
        """What `get_model_info` adds to the results."""
        return self.pipeline.model.identity.record() | {"r2t": self._record().to_json()}

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if self.tokenizer.chat_template:
            text = super().apply_chat_template(chat_history, add_generation_prompt)
        else:
            text = self.builder.chat.render(chat_history, add_generation_prompt=add_generation_prompt)
        return Conversation.of(text, chat_history, add_generation_prompt)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False, *, pool: bool = False) -> list[str]:
        """With `pool`, each response's completion holds e_th."""
        pipeline, builder, seed = self.pipeline, self.builder, torch.initial_seed()  # lm-eval's --seed.
        pipeline.quiet = disable_tqdm or self.rank != 0
        prompts = self.prompts(requests)
        samples = [[replace(each, pool=pool) for each in group] for group in pipeline.requests(builder, prompts, seed)]
        wanted = [request for group in samples for request in group]

        completions = pipeline.complete(builder, wanted, only_saved=True)
        self.tally.counts["cached"] += len(completions)
        missing = [request for request in wanted if request not in completions]
        if builder.spec.has_block and self.rank == 0 and sum(each.rules.budget for each in missing) >= LONG_RUN_TOKENS:
            self.tally.probe = _announced(run_probe(pipeline, {"": builder}, prompts, seed)[""])
        completions |= pipeline.complete(builder, missing, self.tally.activity)

        responses: dict[int, str] = {}
        strip = bool(self.think_end_token)  # As stock does.
        for prompt, indices, group in zip(prompts, occurrences(requests), samples, strict=True):
            context, answers = builder.shown(group[0].context), []
            for request in group:
                self.tally.add(str(requests[indices[0]].task_name), builder, prompt, request, completions[request])
                answer = Response.of(request, completions[request], pipeline.vocabulary, strip=strip)
                answer.prompt, answer.context = prompt.text, context
                answers.append(answer)
            responses.update(zip(indices, cycle(answers)))
        return [responses[index] for index in range(len(requests))]

    def prompts(self, instances: Sequence[Instance], builder: RequestBuilder | None = None) -> list[Prompt]:
        """One for each distinct instance."""
        prompts = []
        for indices in occurrences(instances):
            instance = instances[indices[0]]
            if len(instance.args) > 2 and (set(instance.args[2]) != {"visual"} or not self.MULTIMODAL):
                raise media_refusal(instance.task_name, self.pipeline.model.name)
            # With several processes, lm-eval repeats the last instance to even out their shares.
            samples = instance.repeats if self.world_size > 1 else len(indices)
            prompts.append(prompt_of(instance, builder or self.builder, self._settings(instance), samples))
        return prompts

    def compose(self, instances: Sequence[Instance]) -> list[Request]:
        """The requests that `generate_until` would make: each distinct instance's samples in turn."""
        groups = self.pipeline.requests(self.builder, self.prompts(instances), torch.initial_seed())
        return [request for group in groups for request in group]

    def probe(
        self,
        tasks: Sequence[Task],
        instances: Sequence[Instance],
        methods: Mapping[str, Method],
        *,
        only_saved: bool = False,
    ) -> dict[str, ProbeResult]:
        """`run_probe`, on `instances` that come from `tasks`."""
        builders = {name: self._builder_for(method) for name, method in methods.items()}
        for questions in map(questions_of, tasks):
            for builder in builders.values():
                builder.priming.prepare(questions)
        prompts = self.prompts(instances, next(iter(builders.values())))
        return run_probe(self.pipeline, builders, prompts, torch.initial_seed(), only_saved=only_saved)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if any(len(request.args) > 2 for request in requests):
            raise R2TError("Images are taken in generation tasks only. Run this task with --model hf-multimodal.")
        scores = self._score("loglikelihood", super().loglikelihood, requests, disable_tqdm)
        return [(likelihood, is_greedy) for likelihood, is_greedy in scores]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        return self._score("loglikelihood_rolling", super().loglikelihood_rolling, requests, disable_tqdm)

    def _builder_for(self, method: Method) -> RequestBuilder:
        return self.pipeline.builder(method.but(chat_date=method.spec.chat_date or self._cache_date))

    def _settings(self, instance: Instance) -> Settings:
        arguments, budget = instance.args[1], self._cli_budgets.get(instance.task_name)
        if budget is not None:
            arguments = arguments | dict.fromkeys(BUDGET_NAMES, budget)
        settings = resolve_settings(arguments, self.generation_config, self.max_gen_toks)
        if budget is None and instance.task_name in self._cli_budgets:
            return replace(settings, trace_budget=MAX_TRACE_TOKENS)  # The task's own was meant for an answer.
        return settings

    def _record(self) -> RunRecord:
        return self.tally.record(self.builder, self.pipeline.model, torch.initial_seed())

    @contextmanager
    def _resumable(self, arguments: Arguments, tasks: Mapping[str, Task], run: Run) -> Iterator[None]:
        """Keep the run's work in its output folder until its results are saved, unless it has a cache.

        It takes what it can from every stopped run's file there, and deletes only that of a run with the same requests.
        """
        if run.folder is None:
            yield
            return
        prefix = run.folder / f"{RESUME}{self._requests_digest(arguments, tasks, run)}"
        own_store = self.pipeline.cache.store
        run.guard_output(self, partial(Store.delete, prefix))
        store = own_store if own_store.path else Store.for_rank(prefix, self.rank)
        store.lenders = sorted(run.folder.glob(f"{RESUME}*.db"))
        self.pipeline.use_store(store)
        try:
            yield
        finally:
            store.lenders = []
            self.pipeline.use_store(own_store)

    def _requests_digest(self, arguments: Arguments, tasks: Mapping[str, Task], run: Run) -> str:
        configs = {}
        for name, task in tasks.items():
            config = task.dump_config()
            metadata = config.get("metadata", {})  # lm-eval copies the model's arguments into it.
            config["metadata"] = {key: value for key, value in metadata.items() if key not in run.model_args}
            configs[name] = re.sub(r" at 0x[0-9a-f]+", "", str(config))  # Functions show their addresses.
        rotation = self.method.rotation
        method = self.method.spec.record(), rotation and rotation.digest
        asked = [arguments.get(name) for name in REQUEST_ARGUMENTS], torch.initial_seed(), run.fewshot_seed
        model, chat = self.pipeline.model, self.pipeline.chat
        setup = asdict(model.identity), model.backend, chat.tokenizer.chat_template, chat.template_args, self.max_length
        return digest(setup, method, configs, asked)[:12]

    def _score(self, kind: str, stock: Callable[..., list[Any]], requests: list[Instance], quiet: bool) -> list[Any]:
        """Stock's log-likelihoods, unprimed, through our own cache entries."""
        cache = self.pipeline.cache
        options = self.max_length, self.add_bos_token, self.prefix_token_id, getattr(self, "softmax_dtype", None)
        scores: dict[int, object] = {}
        if self.world_size == 1:  # Processes must all score as many requests, or stock's collective calls hang.
            scores = cache.find({index: (kind, options, each.args) for index, each in enumerate(requests)})
        self.tally.counts.update({"unprimed": len(requests), "cached": len(scores)})
        missing = [index for index in range(len(requests)) if index not in scores]

        def save(_kind: str, arguments: tuple[str, ...], score: object) -> None:
            cache.save((kind, options, arguments), score)

        self.cache_hook = SimpleNamespace(add_partial=save)
        try:
            if missing:
                scores.update(zip(missing, stock([requests[index] for index in missing], quiet), strict=True))
        finally:
            cache.store.flush()
        return [scores[index] for index in range(len(requests))]


def _complete_sample(sample: dict[str, Any], repeats: int) -> None:
    """Log the templated prompt, the context that the model really read and, on any task, what it generated."""
    generations: list[Generation] = []
    for index, responses in enumerate(sample["resps"]):
        if isinstance(responses[0], Response):
            sample["arguments"][index] = (responses[0].prompt, *sample["arguments"][index][1:])
            sample.setdefault("context", responses[0].context)
            generations += map(describe_generation, responses[:repeats])  # Several processes pad with more.
    if generations:
        sample.setdefault("generations", generations)
        sample["prompt_hash"] = hash_string(sample["arguments"][0][0])


def _label_unprimed(results: dict[str, Any], tasks: set[str]) -> None:
    """lm-eval's table shows every row under the model's arguments, though log-likelihoods are never primed."""

    def are_unprimed(name: str) -> list[bool]:
        members = results.get("group_subtasks", {}).get(name)
        return [flag for member in members for flag in are_unprimed(member)] if members else [name in tasks]

    for table in ("results", "groups"):
        for name, row in results.get(table, {}).items():
            if any(flags := are_unprimed(name)):
                label = "not primed" if all(flags) else "partly primed"
                results[table][name] = row | {"alias": f"{row.get('alias', name)} ({label})"}


def _announced(result: ProbeResult) -> ProbeResult:
    if warning := result.warning():
        logger.warning("The probe found that this primer %s The run goes ahead; `r2t probe` shows more.", warning)
    else:
        logger.info("The probe found the model fluent, and %s.", "thinking" if result.thinks else "not thinking")
    return result
