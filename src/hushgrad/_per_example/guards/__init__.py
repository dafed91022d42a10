"""What decides whether a pass may be used: the probe, and the guards against writes to the model."""
