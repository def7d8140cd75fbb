"""HTTP in, HTTP out. No state, no torch, no model names."""
