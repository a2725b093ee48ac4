"""Records, the run folder, and SuperBench's formats."""
