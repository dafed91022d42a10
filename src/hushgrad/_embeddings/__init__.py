"""Large embedding `tables`, sharded or lazily noised, and the `pipeline` that overlaps their lookups with a step."""
