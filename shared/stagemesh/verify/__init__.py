"""`stagemesh verify`: serves a checkpoint, and has its reference implementation judge what came out."""
