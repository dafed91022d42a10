from support.command import hushgrad, runs  # noqa: F401
