"""A small continuous-batching engine on torch."""
