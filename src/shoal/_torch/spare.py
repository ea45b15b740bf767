"""What the launcher's spare loads, so that a replacement need not."""


def import_ahead() -> None:
    """Every optimizer imports this, and it takes as long as torch itself."""
    import torch._dynamo  # noqa: F401
