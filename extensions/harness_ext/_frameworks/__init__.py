"""What the adapters for agent frameworks share: a run as steps, and its transcript."""
