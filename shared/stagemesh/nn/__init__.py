"""Torch building blocks that the workers share. Nothing that a gateway imports may import this."""
