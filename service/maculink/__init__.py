"""Maculink: AMD triage for eye clinics, from DICOM in to DICOM out."""
