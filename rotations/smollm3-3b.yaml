note: >-
  A study of a real thinking model, in Base mode, that a CPU can run. The paper's vector derails this model, so the
  vector and its control have their 32 outlying coordinates zeroed. The rotation was fitted on 12 problems each of GSM8K
  and of MATH-500's easiest level, and GSM8K's own pairs are left out. The system instruction keeps the answers short.
model: HuggingFaceTB/SmolLM3-3B
modes: [base]
rotation: smollm3-3b-base.safetensors
tasks:
  - {problems: "hf://openai/gsm8k", metadata: {config: main, split: test}}
limit: 300
system_instruction: Keep your working to a few short lines.
gen_kwargs: {max_gen_toks: 256}
drop_outliers: 32
controls: [mean]
