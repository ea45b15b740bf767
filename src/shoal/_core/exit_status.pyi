def set_failure(message: bytes, /) -> None:
    """Unless the message is empty, a process that would exit with 0 prints it and exits with 1."""
