"""Bounded parsing of DICOM files, and the attributes that Maculink reads from them."""
