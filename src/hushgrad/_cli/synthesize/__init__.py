"""`hushgrad synthesize`: a private copy of a table, or of labelled text."""
