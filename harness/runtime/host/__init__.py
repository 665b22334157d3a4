"""What hosts and clients can do, and how a runner opens and closes."""
