"""Autoregressive stages, on vLLM or on the native engine."""
