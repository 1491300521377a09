note: >-
  A small study of a real thinking model, in Reasoning mode, that a CPU can run. The vector has its 32 outlying
  coordinates zeroed, and begins a trace that the model goes on with. The other condition closes the unprimed trace after
  256 tokens. GSM8K's own pairs are left out of the rotation. The system instruction keeps the answers short.
model: HuggingFaceTB/SmolLM3-3B
modes: [reasoning]
rotation: smollm3-3b-reasoning.safetensors
tasks:
  - {problems: "hf://openai/gsm8k", metadata: {config: main, split: test}}
limit: 30
system_instruction: Keep your working to a few short lines.
gen_kwargs: {max_gen_toks: 1024}
drop_outliers: 32
layout: open
conditions:
  - {rotation: none, think_budget: 256}
