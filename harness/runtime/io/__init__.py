"""The event loop, the writer and timers. Nothing here knows what work is."""
