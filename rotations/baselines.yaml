# r2t study baselines --model MODEL --output FOLDER
# For a pair of checkpoints add --reasoning-model, and for a model that always thinks, --modes reasoning.
note: >-
  R2T against the usual baselines: other vectors, NoThinking (Ma et al., arXiv 2504.09858), filler tokens (Pfau et al.,
  arXiv 2404.15758), budget forcing (Muennighoff et al., arXiv 2501.19393) and a chain-of-thought instruction.
tasks:
  - {task: r2t_aime25, repeats: 8}
  - {task: r2t_aime26, repeats: 8}
  - r2t_gpqa_diamond
controls:
  - random
  - empty
  - {name: nothinking, rotation: none, think_text: "I have finished thinking.", modes: [reasoning]}
  - {name: filler, rotation: none, think_text: ". . . . . . . . . . . . . . . . . . . . . . . . . . . . . . . ."}
  - {rotation: none, think_budget: 2048, modes: [reasoning]}
  - {name: wait, rotation: none, waits: 1, modes: [reasoning]}
  - {name: cot, rotation: none, system_instruction: Think step by step before you answer., modes: [base]}
