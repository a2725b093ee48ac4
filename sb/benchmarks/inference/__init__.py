"""Inference: models run on engines, which share one small interface."""
