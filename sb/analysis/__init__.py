"""Judges what was collected. It reads data only, so it works on any machine."""
