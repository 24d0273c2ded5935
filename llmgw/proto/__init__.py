"""What crosses a process or is stored."""
