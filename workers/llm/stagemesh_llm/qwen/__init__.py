"""Qwen3-TTS, Qwen3-Omni and Qwen2.5-Omni."""
