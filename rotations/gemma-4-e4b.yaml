note: >-
  Sampling follows the paper's Table 2. MATH-Vision is primed by a rotation fitted on the four text tasks.
  The paper names no token budget: the 32,768 here is ours.
model: google/gemma-4-E4B-it
model_args: {dtype: bfloat16}
gen_kwargs: {temperature: 1.0, top_k: 64, top_p: 0.95}
tasks:
  - {task: r2t_aime25, repeats: 8}
  - {task: r2t_aime26, repeats: 8}
  - r2t_gpqa_diamond
  - r2t_bigcodebench
  - {task: r2t_mathvision, fit: false}
solvers: [nearest, svd]
controls: [mean, random, empty]

# The paper's own figures (Sharma, Pal and Zouaq, Table 1 and section 6), each from one run. They were not reproduced here.
paper:
  r2t_aime25:
    base: {acc: 36.67, tokens: 3438}
    base_r2t: {acc: 40.00, tokens: 5408}
    reasoning: {acc: 40.00, tokens: 6968}
    reasoning_r2t: {acc: 50.00, tokens: 5891}
  r2t_aime26:
    base: {acc: 33.33, tokens: 3691}
    base_r2t: {acc: 46.67, tokens: 5422}
    reasoning: {acc: 43.33, tokens: 6829}
    reasoning_r2t: {acc: 53.33, tokens: 5586}
  r2t_gpqa_diamond:
    base: {acc: 55.07, tokens: 1979}
    base_r2t: {acc: 64.00, tokens: 3254}
    reasoning: {acc: 58.67, tokens: 3646}
    reasoning_r2t: {acc: 60.33, tokens: 3342}
  r2t_bigcodebench:
    base: {acc: 36.67, tokens: 608}
    base_r2t: {acc: 38.38, tokens: 1238}
    reasoning: {acc: 36.84, tokens: 1227}
    reasoning_r2t: {acc: 37.98, tokens: 1252}
  r2t_mathvision:  # Its text gives no figure for Base.
    base_r2t: {acc: 38.1}
    reasoning: {acc: 34.9}
    reasoning_r2t: {acc: 37.8}
