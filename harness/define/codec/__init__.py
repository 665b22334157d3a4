"""The parts of `Codec`.

`shapes` reads an annotation. `forms`, `mixed` and, for pydantic, `models` turn its values into JSON
and back. `guards` passes the values that are sure to come back, and `exactness` compares the rest
with their copies.
"""
