"""What keeps a pass from leaving data behind: in buffers, parameters, modules or Python objects."""
