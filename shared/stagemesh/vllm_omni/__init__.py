"""Reads what `vllm serve --omni` is given: its flags and its deploy file. docs/vllm-omni.md is the manual."""
