"""One owner's part of the memory that a server's open requests hold."""


class Share:
    """Counts the memory that one owner's open requests hold.

    An owner may hold as much as is still free. So one gets at most half, and leaves room for others.
    """

    def __init__(self, owner: str = "") -> None:
        self.owner = owner
        self.held = 0
