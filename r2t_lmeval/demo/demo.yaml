note: >-
  A demonstration of the pipeline on a toy model of 0.6 million parameters, trained on generated arithmetic.
  Whatever it shows, it is no evidence about large models. It never learnt to answer after a trace that
  was replaced, cut short or prolonged, so those baselines do it great harm.
model: model
tasks:
  - problems: problems/sums.jsonl
  - problems: problems/balances.jsonl
  - problems: problems/digits.jsonl
repeats: 4
gen_kwargs: {max_gen_toks: 128}
controls:
  - random
  - empty
  - {name: nothinking, rotation: none, think_text: "I have finished thinking.", modes: [reasoning]}
  - {rotation: none, think_budget: 16, modes: [reasoning]}
  - {name: wait, rotation: none, waits: 1, modes: [reasoning]}
