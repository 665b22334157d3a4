"""The scheduler, `Harness`, and the running `Context`."""
