"""Builds images, and prepares nodes with them."""
