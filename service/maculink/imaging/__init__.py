"""Loading a file as a photograph or B-scans, or rejecting it with a reason."""
