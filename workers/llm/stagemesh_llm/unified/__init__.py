"""The thinkers of BAGEL and HunyuanImage-3.0."""
