"""The catalogue of sentence encoders, and the pinning and download of any other."""

from pathlib import Path

from compass.errors import Unavailable
from compass.versions.digest import compute_directory_digest
from compass.versions.spec import Source

ENCODERS = {
    "english": Source(
        checkpoint="sentence-transformers/all-MiniLM-L6-v2",
        revision="1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    ),
    "multilingual": Source(
        checkpoint="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        revision="e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    ),
}
DEFAULT_ENCODER = "english"
# Stored versions hold a digest of the files that match, so no pattern can be added.
_FILE_PATTERNS = [
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*model.safetensors",
    "*-of-*.safetensors",
]


def pin_encoder(reference: str) -> Source:
    """Pin a catalogue name, a directory, or `owner/name[@revision]`."""
    from compass.versions.hub import download_files

    if reference in ENCODERS:
        return ENCODERS[reference]
    if (directory := Path(reference).expanduser()).is_dir():
        return Source(checkpoint=str(directory.resolve()), digest=_compute_digest(directory))
    hub_id, _, revision = reference.partition("@")
    if hub_id.count("/") != 1 or hub_id.startswith((".", "/")):
        raise Unavailable(
            f"Unknown encoder {reference!r}: no such directory. Expected {', '.join(ENCODERS)}, "
            "none, a directory, or a hub id such as sentence-transformers/all-mpnet-base-v2."
        )
    snapshot = download_files(hub_id, revision or None, ["*.json"]).directory
    return Source(checkpoint=hub_id, revision=snapshot.name)


def download_encoder(source: Source) -> Path:
    """Return a directory with the pinned files. A cached commit needs no network."""
    from compass.versions.hub import download_files

    if source.revision:
        return download_files(source.checkpoint, source.revision, _FILE_PATTERNS).directory
    if not (directory := Path(source.checkpoint)).is_dir():
        raise Unavailable(f"The encoder {directory} is not a directory, and has no revision.")
    if source.digest != _compute_digest(directory):
        raise Unavailable(
            f"The files in {directory} do not match the encoder's digest={source.digest!r}. "
            "Restore them, or tune again with the changed files."
        )
    return directory


def _compute_digest(directory: Path) -> str:
    """Cover the modules' subdirectories, and pickled weights, which a local encoder may load."""
    patterns = [prefix + name for prefix in ("", "*/") for name in (*_FILE_PATTERNS, "*model.bin")]
    paths = {path for pattern in patterns for path in directory.glob(pattern) if path.is_file()}
    return compute_directory_digest(directory, (p.relative_to(directory).as_posix() for p in paths))
