"""What the model adapters share."""
