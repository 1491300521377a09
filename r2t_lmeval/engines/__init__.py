"""Requests in, completions out, through either engine. Knows nothing of lm-eval."""
