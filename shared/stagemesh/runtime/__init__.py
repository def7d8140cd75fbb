"""Runs stages: `host` drives one on its own thread, and `worker` connects hosts to the bus."""
