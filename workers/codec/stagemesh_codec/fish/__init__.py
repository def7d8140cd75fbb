"""Fish Speech S2."""
