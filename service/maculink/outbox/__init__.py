"""The transactional outbox: the reports and alerts that are queued for each destination."""
