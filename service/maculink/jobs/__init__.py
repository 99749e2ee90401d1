"""What the workers do, and when."""
