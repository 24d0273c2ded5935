"""The cluster as one file: what `ctl get` prints, and `ctl apply` takes back."""
