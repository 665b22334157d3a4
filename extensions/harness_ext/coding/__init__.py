"""The tools of a coding agent: read, write, edit, search and a shell."""

from harness.extend import needs_extra

with needs_extra("coding"):
    from harness_ext.coding.workspace import Workspace

__all__ = ["Workspace"]
