"""Whole models: training and inference."""
