"""The worklist, the JSON API and the metrics, over HTTP."""
