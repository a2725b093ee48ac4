"""Single operators and embedding lookups, in torch."""
