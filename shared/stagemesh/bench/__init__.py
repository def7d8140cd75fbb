"""`stagemesh bench`: load against any OpenAI-compatible URL."""
