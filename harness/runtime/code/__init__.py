"""One attempt of an author's code: its context, and what is stored when it ends."""
