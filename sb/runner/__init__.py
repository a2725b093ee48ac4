"""Carries out a plan: one connection and one worker for each node."""
