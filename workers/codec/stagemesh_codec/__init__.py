"""Stages that end in a waveform."""
