"""What is called beside training: `verify`, `audit`, `private_mean` and `replace_batch_norm`."""
