"""Measurements of Harness, alone and beside its peers. See README.md."""
