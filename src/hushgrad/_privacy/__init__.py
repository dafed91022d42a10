"""What the guarantee is made of: the `mechanisms` that sample and noise, the `clipping` rules, and the `accounting`."""
