"""The acceptance report: a verdict with its evidence, for someone who does not have the results."""
