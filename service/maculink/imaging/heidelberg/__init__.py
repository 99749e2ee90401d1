"""Readers of Heidelberg's own export formats: E2E, VOL and the XML directory."""
