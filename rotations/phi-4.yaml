note: >-
  Sampling follows the paper's Table 2. The base model is greedy, so it is run once per problem. The reasoning
  model's card is reported to recommend temperature 0.8 and top_k 50, not 0.6 and 20.
  The paper names no token budget: the 32,768 here is ours.
model: microsoft/phi-4
reasoning_model: microsoft/Phi-4-reasoning-plus
model_args: {dtype: bfloat16}
base_gen_kwargs: {do_sample: false}
reasoning_gen_kwargs: {temperature: 0.6, top_k: 20, top_p: 0.95}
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
    base: {acc: 16.67, tokens: 1672}
    base_r2t: {acc: 20.00, tokens: 1639}
    reasoning: {acc: 73.33, tokens: 15053}
    reasoning_r2t: {acc: 76.67, tokens: 17108}
  r2t_aime26:
    base: {acc: 10.00, tokens: 1380}
    base_r2t: {acc: 16.67, tokens: 1515}
    reasoning: {acc: 76.67, tokens: 17077}
    reasoning_r2t: {acc: 80.00, tokens: 17540}
  r2t_gpqa_diamond:
    base: {acc: 54.55, tokens: 658}
    base_r2t: {acc: 56.57, tokens: 746}
    reasoning: {acc: 69.19, tokens: 11353}
    reasoning_r2t: {acc: 69.70, tokens: 11569}
  r2t_bigcodebench:
    base: {acc: 39.91, tokens: 242}
    base_r2t: {acc: 39.74, tokens: 582}
    reasoning: {acc: 43.68, tokens: 4172}
    reasoning_r2t: {acc: 44.03, tokens: 3962}
