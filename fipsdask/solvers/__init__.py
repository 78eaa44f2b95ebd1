"""The plan, and a Dask graph for each method."""
