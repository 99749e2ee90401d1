"""Grading of OCT: each B-scan on its own (`grader`), then the acquisition (`judge`)."""
