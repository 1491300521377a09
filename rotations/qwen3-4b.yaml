note: >-
  Sampling follows the paper's Table 2. The thinking model's card recommends temperature 0.6, not 1.0.
  The paper names no token budget: the 32,768 here is ours.
model: Qwen/Qwen3-4B-Instruct-2507
reasoning_model: Qwen/Qwen3-4B-Thinking-2507
model_args: {dtype: bfloat16}
base_gen_kwargs: {temperature: 0.7, top_k: 20, top_p: 0.8}
reasoning_gen_kwargs: {temperature: 1.0, top_k: 20, top_p: 0.95}
tasks:
  - {task: r2t_aime25, repeats: 8}
  - {task: r2t_aime26, repeats: 8}
  - r2t_gpqa_diamond
  - r2t_bigcodebench
solvers: [nearest, svd]
controls: [mean, random, empty]

# The paper's own figures (Sharma, Pal and Zouaq, Table 1), each from one run. They were not reproduced here.
paper:
  r2t_aime25:
    base: {acc: 43.33, tokens: 10444}
    base_r2t: {acc: 46.67, tokens: 8299}
    reasoning: {acc: 70.00, tokens: 20944}
    reasoning_r2t: {acc: 80.00, tokens: 20894}
  r2t_aime26:
    base: {acc: 40.00, tokens: 9359}
    base_r2t: {acc: 53.33, tokens: 8855}
    reasoning: {acc: 70.00, tokens: 20609}
    reasoning_r2t: {acc: 73.33, tokens: 21076}
  r2t_gpqa_diamond:
    base: {acc: 46.67, tokens: 737}
    base_r2t: {acc: 48.48, tokens: 549}
    reasoning: {acc: 67.17, tokens: 8018}
    reasoning_r2t: {acc: 69.19, tokens: 9126}
  r2t_bigcodebench:
    base: {acc: 38.24, tokens: 409}
    base_r2t: {acc: 38.51, tokens: 404}
    reasoning: {acc: 41.58, tokens: 5787}
    reasoning_r2t: {acc: 41.84, tokens: 5670}
