note: >-
  Sampling follows the paper's Table 2. The weights are NF4, as in appendix A.3.
  The paper names no token budget: the 32,768 here is ours.
model: google/gemma-4-31B-it
model_args: {dtype: bfloat16, quantize: nf4}
gen_kwargs: {temperature: 1.0, top_k: 64, top_p: 0.95}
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
    base: {acc: 70.00, tokens: 2927}
    base_r2t: {acc: 73.33, tokens: 4110}
    reasoning: {acc: 83.33, tokens: 7170}
    reasoning_r2t: {acc: 86.67, tokens: 4240}
  r2t_aime26:
    base: {acc: 80.00, tokens: 2119}
    base_r2t: {acc: 83.33, tokens: 2036}
    reasoning: {acc: 83.33, tokens: 7894}
    reasoning_r2t: {acc: 86.67, tokens: 3098}
  r2t_gpqa_diamond:
    base: {acc: 74.24, tokens: 1284}
    base_r2t: {acc: 78.28, tokens: 1390}
    reasoning: {acc: 84.34, tokens: 5728}
    reasoning_r2t: {acc: 86.87, tokens: 5614}
  r2t_bigcodebench:
    base: {acc: 46.49, tokens: 364}
    base_r2t: {acc: 47.54, tokens: 1577}
    reasoning: {acc: 48.51, tokens: 2198}
    reasoning_r2t: {acc: 48.25, tokens: 2291}
