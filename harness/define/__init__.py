"""What authors write and see."""
