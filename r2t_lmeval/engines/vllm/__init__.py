"""The engine of `vllm-r2t`. Only that model imports it."""
