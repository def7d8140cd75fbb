"""Random-weight checkpoints of the diffusion families."""
