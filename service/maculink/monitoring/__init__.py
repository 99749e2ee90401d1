"""Health checks, Prometheus metrics and preflight checks."""
