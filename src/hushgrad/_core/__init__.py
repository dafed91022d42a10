"""What every other part may use, and needs no torch: errors, optional extras, the version, notes and charts."""
