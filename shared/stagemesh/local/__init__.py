"""A whole mesh on one machine, as `stagemesh serve` runs it."""
