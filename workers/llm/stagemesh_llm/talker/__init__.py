"""The engine for talkers: models that turn text, as it arrives, into frames of codes."""
