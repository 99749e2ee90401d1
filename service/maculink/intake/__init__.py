"""Receiving instances: the DICOM listener, and the spool that every protocol writes to."""
