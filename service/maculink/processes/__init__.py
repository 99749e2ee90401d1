"""The service's processes, and the supervisor that starts, monitors and restarts them."""
