"""Re-grading stored studies after a change of bundle, code or settings."""
