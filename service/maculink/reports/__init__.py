"""Builds a study's DICOM result objects. Nothing here uses the database or the network."""
