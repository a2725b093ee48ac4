"""The one loader: it turns a run folder or a SuperBench summary into a `Fleet`."""
