"""The decisions, as pure functions: no I/O, no clock and no event loop."""
