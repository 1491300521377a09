"""Tiny random checkpoints of each family, and short ways to run them."""

import gzip
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from lm_eval.api.instance import Instance
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import r2t_lmeval
from r2t_lmeval import Rotation

ROOT = Path(__file__).resolve().parents[2]
DEMO = Path(r2t_lmeval.__file__).parent / "demo"
DEMO_MODEL = str(DEMO / "model")
DEMO_PROBLEMS = {path.stem: str(path) for path in sorted((DEMO / "problems").glob("*.jsonl"))}
DEMO_ROTATIONS = {mode: str(ROOT / "rotations" / f"demo-{mode}.safetensors") for mode in ("base", "reasoning")}
FIXTURES = ROOT / "tests" / "fixtures"
SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDTH, WINDOW = 64, 24

HYBRID_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
CHANNEL_TEMPLATE = (
    "{# Traces end with <channel|>. #}{{ bos_token }}{% if enable_thinking %}<|think|>{% endif %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
GEMMA_MEDIA = {
    **{"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"},
    **{"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
}


def make_tokenizer(template=HYBRID_TEMPLATE, *, gemma=False, think_tokens=True):
    alphabet = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if gemma:
        backend.add_special_tokens(["<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"])
        names = {"bos_token": "<bos>", "eos_token": "<turn|>", "extra_special_tokens": GEMMA_MEDIA}
    else:
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        backend.add_tokens(["<think>", "</think>"] if think_tokens else [])
        names = {"eos_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", chat_template=template, **names
    )


def make_config(family, tokenizer):
    common = {
        **{"vocab_size": len(tokenizer), "hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096},
        **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.2},
    }
    if family.startswith("gemma"):
        return _gemma_config(family, common, tokenizer)
    options = {
        "qwen3": {"head_dim": 16},
        "phi3": {"num_attention_heads": 20, "num_key_value_heads": 10, "head_dim": 16},
        "mistral": {"sliding_window": WINDOW},
        "smollm3": {"no_rope_layer_interval": 2},
    }
    return transformers.AutoConfig.for_model(family, **common | options.get(family, {}))


def _gemma_config(family, common, tokenizer):
    """`gemma-e4b` shares keys and has per-layer inputs; `gemma-31b` has keys for values and bidirectional images."""
    variant = {
        "gemma-e4b": {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},
        "gemma-31b": {
            **{"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
            "use_bidirectional_attention": "vision",
        },
    }[family]
    text = common | {
        **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
        **{"sliding_window": WINDOW, "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 30.0},
        "vocab_size_per_layer_input": len(tokenizer),
    }
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 256}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in GEMMA_MEDIA.items()}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    untied = {"tie_word_embeddings": False}  # Tied random weights only repeat their last token.
    return transformers.Gemma4Config(
        text_config=text | variant | untied, vision_config=vision, audio_config=None, **ids, **untied
    )


def save_checkpoint(folder, family, *, template=None, seed=0, think_tokens=True):
    gemma = family.startswith("gemma")
    template = template or (CHANNEL_TEMPLATE if gemma else HYBRID_TEMPLATE)
    tokenizer = make_tokenizer(template, gemma=gemma, think_tokens=think_tokens)
    torch.manual_seed(seed)
    auto = transformers.AutoModelForImageTextToText if gemma else transformers.AutoModelForCausalLM
    auto.from_config(make_config(family, tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if gemma:
        transformers.Gemma4Processor(
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            image_processor=transformers.Gemma4ImageProcessor(max_soft_tokens=70),
            video_processor=transformers.Gemma4VideoProcessor(),
            tokenizer=tokenizer,
            chat_template=template,
        ).save_pretrained(folder)
    return str(folder)


def random_rotation(width=WIDTH, rows=12, seed=0):
    return Rotation.fit(*np.random.default_rng(seed).standard_normal((2, rows, width)))


def instances(prompts, *, task="probe", repeats=1, images=None, **generation):
    """Generation requests as lm-eval makes them: one instance, repeated for each sample."""
    made = []
    for index, prompt in enumerate(prompts):
        media = ({"visual": [images[index]]},) if images and images[index] else ()
        arguments = (prompt, {"until": [], "max_gen_toks": 24, **generation}, *media)
        made += [Instance("generate_until", {"problem": prompt}, arguments, 0, (task, index, repeats))] * repeats
    return made


def load(model, rotation=None, **arguments):
    from r2t_lmeval.harness.model import R2TLM

    return R2TLM(model, rotation=rotation, **{"device": "cpu", "dtype": "float32", **arguments})


def complete(model, requests, **options):
    return [response.completion for response in model.generate_until(requests, disable_tqdm=True, **options)]


def embed(model, requests):
    """e_in of each distinct request."""
    return np.stack(model.pipeline.embed([model.builder.bare_context(prompt) for prompt in model.prompts(requests)]))


@contextmanager
def generated():
    """Collects the requests for which an engine generates, leaving aside the probe's few tokens."""
    from r2t_lmeval.method.pipeline import Progress

    finish, requests = Progress.finish, []

    def note(progress, request, completion):
        if progress.title != "Probing":
            requests.append(request)
        finish(progress, request, completion)

    with mock.patch.object(Progress, "finish", note):
        yield requests


def tokens(model, requests):
    return [completion.tokens for completion in complete(model, requests)]


def demo_prompts(count, kind="sums"):
    rows = [json.loads(line) for line in Path(DEMO_PROBLEMS[kind]).read_text().splitlines()[:count]]
    return [f"{row['problem']}\n\nPut your final answer within \\boxed{{}}." for row in rows]


def command(program, *arguments):
    return [str(Path(sys.executable).with_name(program)), *map(str, arguments)]


def run(program, *arguments, check=True, env=None, cwd=None):
    """Run an installed command."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run(command(program, *arguments), capture_output=True, text=True, env=environment, cwd=cwd)
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def launch_twice(module, *arguments):
    """`accelerate launch`, with two processes. Without GPUs they talk through gloo."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return run("accelerate", "launch", *options, "-m", module, *arguments, env={"CUDA_VISIBLE_DEVICES": ""})


def read_output(folder, task=None):
    """results.json, and one task's samples in order, of an lm-eval output folder."""
    (results,) = Path(folder).rglob("results_*.json")
    (samples,) = Path(folder).rglob(f"samples_{task}_2*.jsonl" if task else "samples_*.jsonl")
    lines = [json.loads(line) for line in samples.read_text().split("\n") if line]
    return json.loads(results.read_text()), sorted(lines, key=lambda line: line["doc_id"])


def evaluate(model, tasks=("r2t_custom",), *, metadata=None, include_path=None, **options):
    """`simple_evaluate`, without indexing lm-eval's own tasks."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    paths = [ROOT / "tasks", *([include_path] if include_path else [])]
    metadata = {"problems": DEMO_PROBLEMS["sums"], **(metadata or {})}
    manager = TaskManager(include_path=paths, include_defaults=False, metadata=metadata)
    return simple_evaluate(model=model, tasks=list(tasks), task_manager=manager, **options)


def count_saved(folder):
    """The number of entries in each cache file of a folder."""
    counts = {}
    for path in Path(folder).glob("*_rank*.db"):
        with closing(sqlite3.connect(path, timeout=60)) as database:
            has_table = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'r2t_v2'").fetchone()
            counts[path.name] = database.execute("SELECT count(*) FROM r2t_v2").fetchone()[0] if has_table else 0
    return counts


@contextmanager
def scripted(reply):
    """Stand in for a capable model: the real one runs, but what it writes is `reply(prompt, delimiters)`."""
    from r2t_lmeval.engines.auto import AutoEngine
    from r2t_lmeval.engines.paged import stepper

    run, scripts = AutoEngine.complete, {}

    def run_with_scripts(engine, requests, *arguments):
        tokenizer = engine._vocabulary.tokenizer
        for request in requests:
            text = reply(tokenizer.decode(request.context.prompt), request.rules.delimiters)
            object.__setattr__(request, "seed", len(scripts))  # Greedy requests would share one.
            scripts[request.seed] = [*request.context.tokens, *tokenizer.encode(text), tokenizer.eos_token_id]
        run(engine, requests, *arguments)

    def follow_scripts(logits, seeds, positions, sampling):
        places = zip(seeds.tolist(), positions.tolist(), strict=True)  # Drafts may lie past a script's end.
        return torch.tensor([scripts[seed][min(position, len(scripts[seed]) - 1)] for seed, position in places])

    with (
        mock.patch.object(AutoEngine, "complete", run_with_scripts),
        mock.patch.object(stepper, "choose_tokens", follow_scripts),
    ):
        yield


def write_benchmarks(folder):
    """Made-up data for all five benchmarks, in R2T_DATA's layout. Every answer is 7, or the option or code for it."""
    from PIL import Image

    def lines(rows):
        return "".join(json.dumps(row) + "\n" for row in rows)

    (folder / "mathvision").mkdir(parents=True)
    for year in (2025, 2026):
        rows = [{"problem_idx": n, "problem": f"Problem {n} of {year}.", "answer": 7} for n in (1, 2)]
        (folder / f"aime_{year}.jsonl").write_text(lines(rows))
    header = "Record ID,Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    (folder / "gpqa_diamond.csv").write_text(header + "r1,SECRET one?,seven,a,b,c\nr2,SECRET two?,seven,d,e,f\n")
    test = (
        "import unittest\nclass TestCases(unittest.TestCase):\n    def test(self):\n        assert task_func() == {}\n"
    )
    code = {"code_prompt": "def task_func():\n", "canonical_solution": "    return 7\n", "entry_point": "task_func"}
    rows = [
        {
            "task_id": f"BigCodeBench/{n}",
            "instruct_prompt": f"Write code {n}.",
            "complete_prompt": f"# code {n}",
            **code,
        }
        | {"test": test.format(expected)}
        for n, expected in enumerate([7, 7, "'what no environment gives'"])
    ]
    (folder / "bigcodebench.jsonl.gz").write_bytes(gzip.compress(lines(rows).encode()))
    Image.new("RGB", (40, 30), "red").save(folder / "mathvision" / "1.png")
    rows = [
        {"id": str(n), "question": f"Picture {n}?\n<image1>", "options": [], "answer": answer, "level": n}
        | {"subject": subject, "image": "1.png"}
        for n, (subject, answer) in enumerate([("counting", "7"), ("metric geometry - area", "8")], 1)
    ]
    (folder / "mathvision" / "testmini.jsonl").write_text(lines(rows))
    return folder


def right_answer(prompt, delimiters):
    """A reply to `write_benchmarks`' problems. Its trace holds a longer, wrong draft of the code."""
    if letter := re.search(r"([A-D])\) seven", prompt):
        return f"{delimiters.opener}Hm.{delimiters.closer}Answer: {letter[1]}"
    if re.search(r"code \d", prompt):
        draft = "```python\ndef task_func():\n    x = 3\n    y = 3\n    return x + y\n```"
        return f"{delimiters.opener}{draft}{delimiters.closer}```python\ndef task_func():\n    return 7\n```"
    return f"{delimiters.opener}Hm.{delimiters.closer}\\boxed{{7}}"


def write_task(folder, name, rows, **config):
    """A stock lm-eval task over local data."""
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": dict.fromkeys(("train", "test"), str(folder / f"{name}.jsonl"))}
    base = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    base |= {"fewshot_split": "train", "doc_to_text": "question", "doc_to_target": "answer"}
    (folder / f"{name}.yaml").write_text(json.dumps(base | config))
