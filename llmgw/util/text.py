"""Text that people hand over in a file or through a pipe."""

import json


def decode(content: bytes) -> str:
    """Unicode in any of its encodings, since PowerShell's `>` writes UTF-16. Other bytes become U+FFFD."""
    return content.decode(json.detect_encoding(content), errors="replace")
