"""Algorithm 1. Read it in this order: spec, prompt, fit, rotation, primer, leave_out, pipeline.

`probe` and `geometry` examine what it makes. It knows nothing of lm-eval, and calls a model only through
`engines.protocol`.
"""
