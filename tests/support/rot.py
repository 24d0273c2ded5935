import os


def rot(path, at=-1):
    """Changes one byte in place, and keeps the file's size and modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at % before.st_size)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 0x40]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
