"""Adapters and tools built on the public API of `harness`, each behind its own extra."""
