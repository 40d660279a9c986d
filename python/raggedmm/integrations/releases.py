"""Trainers change their experts from release to release, so an integration knows each by name."""

from collections.abc import Collection
from importlib import metadata


def known_release(package: str, known: Collection[str]) -> str:
    """The one that is installed."""
    expected = f"expected {' or '.join(known)}, the releases that raggedmm is tested with"
    try:
        release = metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        raise ImportError(f"{package} is not installed, {expected}") from None
    if release not in known:
        raise ImportError(f"{package} is release {release}, {expected}")
    return release
