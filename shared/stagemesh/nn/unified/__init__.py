"""Models in which one transformer both writes text and denoises images. The LLM and diffusion workers share this."""
