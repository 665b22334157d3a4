"""Checks that Harness stays flat with size."""
