from support.command import exact_size, hushgrad, runs  # noqa: F401
