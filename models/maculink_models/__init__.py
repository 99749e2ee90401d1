"""Arrays in, grades out. Nothing here knows of DICOM, SQL or the service."""
