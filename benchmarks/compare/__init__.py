"""The side-by-side table: what is run, in which order, and how it is shown."""
