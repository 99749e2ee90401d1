"""DICOM networking shared by the SCP and SCU roles: associations, status codes and TLS."""
