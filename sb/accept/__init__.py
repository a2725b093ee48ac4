"""The acceptance campaign: from the results so far, what to run next."""
