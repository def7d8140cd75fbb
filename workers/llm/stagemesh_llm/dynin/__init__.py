"""Dynin-Omni."""
