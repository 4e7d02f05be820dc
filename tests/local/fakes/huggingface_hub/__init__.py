"""A hub that lists a model's files, and then cannot be reached."""

from types import SimpleNamespace


def try_to_load_from_cache(name, file):
    return None


def snapshot_download(name, allow_patterns, dry_run=False):
    if dry_run:
        return [SimpleNamespace(file_size=3_400_000_000)]
    raise OSError("Connection refused.\nMore advice.")
