"""The scheduler, and what it offers to hosts and to running code."""
