"""Images, video and sound from diffusers' pipelines."""
