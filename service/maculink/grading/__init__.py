"""Grading instances with model bundles, in the service and from the command line."""
