"""The engines on CUDA: on a GPU where there is one, and on the simulated device everywhere."""

import gc
from contextlib import nullcontext

import pytest
import tiny
import torch
from engine_support import SAMPLED, assert_same, endless, load_on, pooled_run, record, tokens_on_cpu
from simulated_gpu import simulated_gpu
from torch.utils._python_dispatch import _disable_current_modes

from r2t_lmeval import R2TError
from r2t_lmeval.engines import devices
from r2t_lmeval.engines.generate import GenerateEngine
from r2t_lmeval.engines.paged import cache, engine, selfcheck, stepper

PROMPTS = ["Hi", "A prompt that is longer than the window, and than a page too. " * 2, "Why?"]
TOP_P = {"temperature": 0.7, "top_p": 0.8}
slow = pytest.mark.slow


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(selfcheck, "CACHED", (130, 0, 63))  # Quicker.
    monkeypatch.setattr(selfcheck, "TRIALS", ((1, 3),))
    with simulated_gpu() as device:
        yield device


@pytest.fixture(params=[stepper.EagerRunner, stepper.GraphRunner], ids=["eager", "graphs"])
def runner(request, monkeypatch, caplog):
    """Has the engine choose this runner, and fails the test if it falls back."""
    uses_graphs = request.param is stepper.GraphRunner
    monkeypatch.setattr(engine, "STEPS_WORTH_COMPILING", 0 if uses_graphs else 10**9)
    yield request.param
    assert not [entry.message for entry in caplog.get_records("call") if "cannot use" in entry.message]


@pytest.fixture
def long_job(monkeypatch):
    monkeypatch.setattr(engine, "STEPS_WORTH_COMPILING", 0)


def test_the_simulated_device_computes_and_refuses_what_cuda_refuses(gpu):
    numbers = torch.arange(3, device="cuda")
    assert (numbers * 2).tolist() == [0, 2, 4]
    with pytest.raises(TypeError, match="numpy"):
        numbers.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        numbers + torch.ones(3)
    with pytest.raises(torch.OutOfMemoryError), gpu.limited(1000):
        torch.ones(1000, device="cuda")
    copy = numbers.to("cpu", non_blocking=True)
    assert copy.tolist() != [0, 1, 2]
    torch.cuda.synchronize()
    assert copy.tolist() == [0, 1, 2]

    def capture(work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, torch.cuda.graph_pool_handle(), None, "global"):
            work()
        return graph

    gc.disable()
    try:
        for wait in (lambda: numbers[0].item(), lambda: numbers[numbers > 0], lambda: torch.tensor([1], device="cuda")):
            with pytest.raises(RuntimeError, match="capture"):
                capture(wait)
        graph = capture(lambda: numbers.add_(1))
    finally:
        gc.enable()
    assert numbers.tolist() == [0, 1, 2]
    graph.replay()
    assert numbers.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("family", "generation", "drafts"),
    [
        ("qwen3", TOP_P, 2),
        pytest.param("gemma-e4b", SAMPLED, "adaptive", marks=slow),
        pytest.param("gemma-31b", {}, 0, marks=slow),
        pytest.param("phi3", {"temperature": 1.0}, 0, marks=slow),
        pytest.param("smollm3", TOP_P, 0, marks=slow),
    ],
)
def test_both_runners_give_the_tokens_and_embeddings_of_the_cpu(checkpoint, gpu, runner, family, generation, drafts):
    """Pooling hands hidden states to NumPy, which a runner must first bring to the host."""
    path, requests = checkpoint(family), tiny.instances(PROMPTS, repeats=2, max_gen_toks=12, **generation)
    arguments, expected = pooled_run(path, requests)
    model = load_on(gpu, path, engine="paged", draft_tokens=drafts, **arguments)
    assert_same(tiny.complete(model, requests, pool=True), expected)
    assert (gpu.replays > 0) == (runner is stepper.GraphRunner)


@slow
@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b"])
def test_preemption_and_drafting_change_nothing(checkpoint, gpu, runner, family):
    requests = tiny.instances(["Hi " * 10, "Why " * 8], max_gen_toks=85, temperature=0.2, top_k=2)
    with _disable_current_modes():
        expected = tiny.tokens(endless(tiny.load(checkpoint(family))), requests)
    model = endless(load_on(gpu, checkpoint(family), draft_tokens=3, cache_tokens=330))
    assert tiny.tokens(model, requests) == expected
    assert record(model)["set_aside"] > 0
    assert record(model)["tokens_per_step"] > 1


@slow
def test_images_and_shared_prefixes_are_read_on_the_device(checkpoint, gpu, long_job):
    from PIL import Image

    path, rotation = checkpoint("gemma-31b"), tiny.random_rotation()
    requests = tiny.instances(["Shared. " * 50 + end for end in ("A", "Bb", "Ccc")], max_gen_toks=4)
    requests += tiny.instances(["<image> What?"], images=[Image.new("RGB", (40, 30), "red")], task="t", max_gen_toks=4)
    expected = tokens_on_cpu(path, requests, rotation=rotation)
    assert tiny.tokens(load_on(gpu, path, rotation, engine="paged"), requests) == expected


def test_graphs_are_captured_before_any_token_largest_first_and_with_no_collection(checkpoint, gpu, monkeypatch):
    captured, capture = [], stepper.GraphRunner._capture

    def note(self, size, drafts):
        captured.append((size * (1 + drafts), gpu.replays, gc.isenabled()))
        return capture(self, size, drafts)

    monkeypatch.setattr(stepper.GraphRunner, "_capture", note)
    monkeypatch.setattr(engine, "STEPS_WORTH_COMPILING", 0)
    monkeypatch.setattr(engine.PagedEngine, "_trial_fault", lambda *_: "")
    model = load_on(gpu, checkpoint("qwen3"), draft_tokens="adaptive")
    tiny.tokens(model, tiny.instances(PROMPTS[:1], repeats=9, max_gen_toks=3, temperature=1.0))
    assert captured == [(tokens, 0, False) for tokens in (64, 32, 16, 16, 8, 4)]
    assert gpu.replays > 0
    assert gc.isenabled()


@pytest.mark.parametrize("smallest_failing", [4, pytest.param(16, marks=slow)], ids=["in the trial", "after it"])
def test_if_a_step_cannot_be_captured_the_job_runs_without_graphs(checkpoint, gpu, long_job, smallest_failing, caplog):
    requests = tiny.instances(PROMPTS[:1], repeats=9, max_gen_toks=3, temperature=1.0)
    expected = tokens_on_cpu(checkpoint("qwen3"), requests)
    model = load_on(gpu, checkpoint("qwen3"), engine="paged")

    def wait_for_the_device(_module, _inputs, states):
        if states.shape[1] >= smallest_failing:
            states.sum().item()

    model.model.get_decoder().norm.register_forward_hook(wait_for_the_device)
    assert tiny.tokens(model, requests) == expected
    assert "cannot use CUDA graphs" in caplog.text
    assert not gpu.capture_is_broken  # CUDA never saw the wait.


@pytest.mark.parametrize(
    ("kernel", "fault", "reason"),
    [
        ("slice_kernel", lambda arguments: {"scale": arguments["scale"] * 1.001}, "its attention was"),
        ("slice_kernel", lambda arguments: {"window": arguments["window"] - 1}, "its attention was"),
        ("slice_kernel", lambda arguments: 1 / 0, "ZeroDivisionError"),
        ("draw_kernel", lambda arguments: {"noise_keys": arguments["noise_keys"] + 1}, "its sampler chose"),
    ],
)
def test_a_kernel_that_is_slightly_wrong_or_fails_leaves_the_job_to_generate(checkpoint, gpu, kernel, fault, reason):
    stand_in = gpu.kernels[kernel]
    function = stand_in.function
    stand_in.function = lambda **arguments: function(**arguments | fault(arguments))
    requests = tiny.instances(PROMPTS, max_gen_toks=2, **TOP_P)
    model = load_on(gpu, checkpoint("mistral"))
    assert tiny.tokens(model, requests) == tokens_on_cpu(checkpoint("mistral"), requests)
    assert record(model)["engine"] == "generate"
    assert reason in record(model)["engine_reason"]


@pytest.mark.parametrize("noise", [0, 3])
def test_states_of_all_zeros_fail_the_trial_however_noisy_the_model(checkpoint, gpu, noise, monkeypatch):
    step, differences = stepper.Stepper.step, selfcheck._differences

    def step_to_zeros(*arguments):
        tokens, hidden = step(*arguments)
        return tokens, hidden * 0

    monkeypatch.setattr(stepper.Stepper, "step", step_to_zeros)
    monkeypatch.setattr(selfcheck, "_differences", lambda *arguments: (*differences(*arguments)[:2], noise))
    with pytest.raises(R2TError, match=r"100\.0% off the stock model"):
        tiny.tokens(load_on(gpu, checkpoint("qwen3"), engine="paged"), tiny.instances(PROMPTS))


@slow
@pytest.mark.parametrize("family", ["qwen3", "phi3", "gemma-e4b"])
def test_a_sound_engine_passes_the_whole_trial_in_bfloat16(checkpoint, family):
    with simulated_gpu() as gpu:
        model = load_on(gpu, checkpoint(family), dtype="bfloat16")
        tiny.tokens(model, tiny.instances(PROMPTS, max_gen_toks=1))
        assert record(model)["engine"] == "paged", record(model)["engine_reason"]


def test_the_trial_reads_chat_prompts_of_which_one_crosses_a_page(checkpoint, gpu, monkeypatch):
    contexts, differences = [], selfcheck._differences
    monkeypatch.setattr(
        selfcheck, "_differences", lambda *trial: contexts.append(trial[1].context) or differences(*trial)
    )
    model = load_on(gpu, checkpoint("gemma-e4b"), engine="paged", draft_tokens=0)
    tiny.tokens(model, tiny.instances(["Hi"], max_gen_toks=1))
    texts = [model.tokenizer.decode(context.tokens) for context in contexts]
    assert all(text.startswith("<bos><|turn>user\nWhat") and text.endswith("<|turn>model\n") for text in texts)
    assert max(len(context) % 64 for context in contexts) >= 62


@pytest.mark.parametrize(("noise", "expected"), [(0.01, "generate"), (0.4, "paged"), (torch.nan, "paged")])
def test_where_stock_disagrees_with_itself_the_kernel_check_decides(checkpoint, gpu, noise, expected, monkeypatch):
    monkeypatch.setattr(selfcheck, "_differences", lambda *_: (0.5, 0.02, noise))
    model = load_on(gpu, checkpoint("qwen3"), draft_tokens=0)
    tiny.tokens(model, tiny.instances(["Hi"], max_gen_toks=1))
    assert record(model)["engine"] == expected


@pytest.mark.parametrize(
    ("capability", "quantised", "drafts"), [((8, 0), False, True), ((7, 5), False, False), ((9, 0), True, False)]
)
def test_unquantised_models_draft_by_default_from_ampere_on(
    checkpoint, gpu, capability, quantised, drafts, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    monkeypatch.setattr(engine.PagedEngine, "_trial_fault", lambda *_: "")
    model = load_on(gpu, tiny.DEMO_MODEL)
    model.model.is_quantized = model.model.is_loaded_in_4bit = quantised
    tiny.tokens(model, tiny.instances(tiny.demo_prompts(1), repeats=2, max_gen_toks=25))
    assert record(model)["engine"] == "paged"
    assert (record(model)["tokens_per_step"] > 1) == drafts


def test_if_the_trial_fails_only_with_drafts_the_job_runs_without_them(checkpoint, gpu, runner, caplog, monkeypatch):
    step = stepper.Stepper.step

    def spoil_drafted_steps(self, slots, drafts):
        tokens, hidden = step(self, slots, drafts)
        return tokens, -hidden if drafts.count else hidden

    requests = tiny.instances(PROMPTS, max_gen_toks=4, **TOP_P)
    monkeypatch.setattr(stepper.Stepper, "step", spoil_drafted_steps)
    model = load_on(gpu, checkpoint("qwen3"))
    assert tiny.tokens(model, requests) == tokens_on_cpu(checkpoint("qwen3"), requests)
    assert (record(model)["engine"], record(model)["tokens_per_step"]) == ("paged", 1)
    assert "goes on without drafting" in caplog.text
    assert (gpu.replays > 0) == (runner is stepper.GraphRunner)


@pytest.mark.parametrize(
    ("capability", "dtype", "warns"),
    [((7, 5), "bfloat16", True), ((7, 5), "float16", False), ((8, 0), "bfloat16", False)],
)
def test_bfloat16_before_ampere_is_warned_of_with_its_cure(
    checkpoint, gpu, capability, dtype, warns, caplog, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    load_on(gpu, checkpoint("qwen3"), dtype=dtype)
    assert ("dtype=float16 is" in caplog.text) == warns


@pytest.mark.parametrize("family", ["qwen3", pytest.param("gemma-31b", marks=slow)])
def test_only_a_sequence_that_outgrows_the_cache_goes_on_to_generate(checkpoint, gpu, runner, family, monkeypatch):
    """The memory holds one page, which is less than the last request's budget."""
    path, budgets = checkpoint(family), {"Hi": 6, "Why?": 9, "How?": 50}
    requests = [tiny.instances([text], max_gen_toks=budgets[text], **TOP_P)[0] for text in budgets]
    arguments, expected = pooled_run(path, requests)
    assert len(expected[-1].tokens) > 40
    model = load_on(gpu, path, draft_tokens=0, **arguments)
    monkeypatch.setattr(engine, "LEAST_TOKENS", 8)
    monkeypatch.setattr(engine.PagedEngine, "_trial_fault", lambda *_: "")
    monkeypatch.setattr(engine.Planner, "_workspace", lambda *_: 0)
    page = sum(cache.page_bytes(cache.read_layer_shapes(model.model), torch.float32).values())
    monkeypatch.setattr(engine, "free_bytes", lambda _: 2 * page)  # With the scratch page.
    handed_over, complete = [], GenerateEngine.complete

    def note(self, states, listener):
        handed_over.extend(len(request.context) + len(state.tokens) for request, state in states.items())
        complete(self, states, listener)

    monkeypatch.setattr(GenerateEngine, "complete", note)
    assert_same(tiny.complete(model, requests, pool=True), expected)
    assert handed_over == [62]
    assert "outgrew" in record(model)["engine_reason"]


def test_a_job_that_cannot_fit_is_refused_before_the_trial(checkpoint, gpu, monkeypatch):
    monkeypatch.setattr(engine, "check_kernels", lambda *_: pytest.fail("The trial ran."))
    model = load_on(gpu, checkpoint("qwen3"), engine="paged")
    with gpu.limited(devices.RESERVE + 10**6), pytest.raises(R2TError, match="smaller model would fit"):
        tiny.tokens(model, tiny.instances(PROMPTS, max_gen_toks=3000))


@slow
def test_memory_that_runs_out_in_mid_job_costs_no_token(checkpoint, gpu, runner, caplog, monkeypatch):
    """Another program takes all that is free, and the engine's next prefill fails."""
    path = checkpoint("qwen3")
    budgets = {"Hi": 60, "Why?": 8, "How?": 50, "When?": 9, PROMPTS[1]: 30}
    requests = [tiny.instances([text], max_gen_toks=budgets[text], **TOP_P)[0] for text in budgets]
    arguments, expected = pooled_run(path, requests)
    model = load_on(gpu, path, engine="paged", max_batch_size=4, **arguments)
    tiny.tokens(model, tiny.instances(["The trial."], max_gen_toks=1, **TOP_P))
    batches, prefill = [], model.pipeline.engine._paged._reader.prefill

    def prefill_until_full(batch):
        batches.append(batch)
        with gpu.limited(0) if len(batches) == 2 else nullcontext():
            return prefill(batch)

    monkeypatch.setattr(model.pipeline.engine._paged._reader, "prefill", prefill_until_full)
    before = gpu.used
    assert_same(tiny.complete(model, requests, pool=True), expected)
    assert caplog.text.count("ran out of memory") == 1
    assert gpu.used == before


def test_memory_that_never_suffices_is_a_clear_error(checkpoint, gpu, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    monkeypatch.setattr(engine.PagedEngine, "_trial_fault", lambda *_: "")
    monkeypatch.setattr(engine, "release_memory", lambda: None)
    monkeypatch.setattr(engine, "PagedCache", fail)
    with pytest.raises(R2TError, match="out of memory even for one sequence"):
        tiny.tokens(load_on(gpu, checkpoint("qwen3")), tiny.instances(PROMPTS))


def test_prompts_are_embedded_in_smaller_batches_when_memory_is_short(checkpoint, gpu):
    requests = tiny.instances([f"{letter} " * 40 for letter in "abcdefgh"])
    model = load_on(gpu, checkpoint("qwen3"))
    gpu.peak = before = gpu.used
    expected = tiny.embed(model, requests)
    needed = gpu.peak - before
    model = load_on(gpu, checkpoint("qwen3"))
    with gpu.limited(needed // 2):
        assert tiny.embed(model, requests) == pytest.approx(expected, abs=1e-5)


@slow
@pytest.mark.parametrize(("family", "kinds"), [("qwen3", 1), ("smollm3", 2), ("gemma-e4b", 4)])
def test_layers_compile_whole_and_once_for_all_of_a_kind_and_every_batch(checkpoint, family, kinds, monkeypatch):
    class Compiling(stepper.EagerRunner):
        def launch(self, *arguments):
            with stepper.compiled_layers(self._stepper.model):
                return super().launch(*arguments)

    budgets = {"Hi": 6, "Why?": 6, "How?": 4, "When?": 2, PROMPTS[1]: 3}
    requests = [tiny.instances([text], max_gen_toks=budgets[text], temperature=1.0)[0] for text in budgets]
    expected = tiny.tokens(tiny.load(checkpoint(family)), requests)
    graphs, compile_with = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function: compile_with(function, backend=count, fullgraph=True))
    monkeypatch.setattr(engine, "EagerRunner", Compiling)
    model = tiny.load(checkpoint(family))
    assert tiny.tokens(model, requests) == expected
    assert len(graphs) == kinds
    assert all("forward" not in vars(layer) for layer in model.model.get_decoder().layers)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("family", ["qwen3", "phi3", "llama", "gemma-e4b", "gemma-31b"])
def test_on_a_gpu_both_runners_give_the_tokens_of_generate_in_float32(checkpoint, runner, family, drafts):
    requests = tiny.instances(PROMPTS, repeats=5, max_gen_toks=150, temperature=0.7, top_k=3)
    plain = tiny.load(checkpoint(family), tiny.random_rotation(), device="cuda", engine="generate")
    paged = tiny.load(plain.model, tiny.random_rotation(), engine="paged", draft_tokens=drafts, cache_tokens=1500)
    assert tiny.tokens(paged, requests) == tiny.tokens(plain, requests)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("family", ["qwen3", "phi3", "gemma-e4b"])
def test_on_a_gpu_both_runners_pass_their_trial_in_bfloat16(checkpoint, runner, family, quantize):
    model = tiny.load(checkpoint(family), device="cuda", dtype="bfloat16", quantize=quantize)
    tiny.tokens(model, tiny.instances(PROMPTS, **TOP_P))
    assert record(model)["engine"] == "paged", record(model)["engine_reason"]
