"""Clients that send reports and alerts, one module per protocol. None uses the database."""
