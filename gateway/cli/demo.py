def demo() -> None:
    """Show what Winnow does to a long conversation.

    It starts a gateway of its own with the built-in demo model. It needs no key and no network, and leaves nothing
    behind.
    """
    from gateway.cli.demonstration import demonstrate

    demonstrate()
