"""Logging in to machines that are not nodes yet."""

import warnings

# asyncssh names DSA as it loads, and `cryptography` warns about that five times.
warnings.filterwarnings("ignore", "DSA is deprecated", module=r"asyncssh\.")
