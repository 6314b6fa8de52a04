"""The presets and samples that are installed with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def bundled(folder: str, suffix: str) -> dict[str, Path]:
    """The files of one kind, by name. An editable install reads them from the checkout."""
    installed = _PACKAGE / "bundled" / folder
    home = installed if installed.is_dir() else _PACKAGE.parent / folder
    return {path.stem: path for path in sorted(home.glob(f"*{suffix}"))}
