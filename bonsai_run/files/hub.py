"""Finds the file that `-hf REPO[:TAG]` names on Hugging Face, and downloads it once."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from bonsai_run.errors import BonsaiError, UsageError, missing_extra
from bonsai_run.system import replacing

_DRAFTER = re.compile("dspark|dflash", re.IGNORECASE)
_UNPACKED = re.compile(r"[-.]b?f(16|32)\.gguf$", re.IGNORECASE)
_MTP = re.compile(r"-mtp(-Q[0-9]_\w+)?(?=\.gguf$)", re.IGNORECASE)
_PACK = re.compile(r"[-.]((?:PT|[PTI])?Q[0-9]_[^./]*)\.gguf$", re.IGNORECASE)


def _label(file: str) -> str:
    """Returns the tag that chooses this file."""
    match = _PACK.search(file)
    return match[1] if match else file


def _candidates(files: Iterable[str], is_drafter: bool) -> list[str]:
    files = sorted(
        file for file in files if file.lower().endswith(".gguf") and "mmproj" not in file.lower()
    )
    of_kind = [file for file in files if bool(_DRAFTER.search(file)) == is_drafter]
    # A repository that holds only a drafter may name its files in any way.
    return files if is_drafter and not of_kind else of_kind


def _exact(files: list[str], tag: str) -> list[str]:
    """Returns the files whose path, name or pack is the tag."""

    def spellings(file: str) -> set[str]:
        return {name.lower() for name in (file, file.rpartition("/")[2], _label(file))}

    return [file for file in files if tag.lower() in spellings(file)]


def choose_file(
    repo: str,
    files: Iterable[str],
    tag: str,
    is_drafter: bool = False,
    sizes: Mapping[str, int] | None = None,
) -> str:
    """Returns the file with that name or pack, or else the one whose name holds the whole tag.

    If a file has a twin with an MTP block, the twin is chosen, because it is faster.
    """
    files = _candidates(files, is_drafter)
    option = "-hfd" if is_drafter else "-hf"
    usual = [file for file in files if not _UNPACKED.search(file)] or files
    whole = re.compile(rf"(?<![^-./]){re.escape(tag)}[-./]", re.IGNORECASE)
    matches = usual
    if tag:
        matches = _exact(files, tag) or [file for file in files if whole.search(file)]
    twins = [file for file in files if _MTP.search(file) and _MTP.sub("", file) in matches]
    if twins and not tag.lower().endswith(".gguf"):
        paired = {*twins, *(_MTP.sub("", twin) for twin in twins)}
        matches = [file for file in matches if file not in paired] + twins
    if len(matches) == 1:
        return matches[0]
    if not files:
        raise BonsaiError(
            f"{repo} holds no GGUF model that can be run; Bonsai's repositories end in -gguf"
        )
    labels = [_label(file) for file in usual]
    choices = []
    for file, label in zip(usual, labels, strict=True):
        size = f" ({sizes[file] / 1e9:.2f} GB)" if sizes else ""
        choices.append((label if labels.count(label) == 1 else file) + size)
    problem = "holds several models" if matches else f"has no {tag} file"
    raise BonsaiError(
        f"{repo} {problem}; choose with {option} {repo}:TAG from {', '.join(choices)}"
    )


def download(
    name: str, show_progress: bool, file_name: str | None = None, is_drafter: bool = False
) -> Path:
    """Returns the path of the chosen file in the hub's cache, after downloading it if need be."""
    repo, _, tag = name.partition(":")
    tag = file_name or tag
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo):
        raise UsageError(f"-hf and -hfd take OWNER/REPO or OWNER/REPO:TAG, not {name!r}")
    try:
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError as error:
        raise missing_extra("-hf", "hub", error) from error
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not show_progress:
        disable_progress_bars()

    cached: Path | None = None
    folder = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    found = sorted(folder.glob("*/**/*.gguf"), key=lambda file: file.lstat().st_mtime)
    files = {"/".join(file.relative_to(folder).parts[1:]): file for file in found if file.exists()}
    with suppress(BonsaiError):
        cached = files[choose_file(repo, files, tag, is_drafter)]
    if cached and (_exact(_candidates(files, is_drafter), tag) or hub.constants.HF_HUB_OFFLINE):
        return cached
    # Short of an exact match, only the repository's list tells whether another file fits better.
    listing = Path(hub.constants.HF_ASSETS_CACHE, "bonsai-run", repo, "files-1.txt")
    with suppress(BonsaiError, OSError, KeyError, ValueError):
        return files[choose_file(repo, listing.read_text("utf-8").splitlines(), tag, is_drafter)]
    try:
        entries = hub.list_repo_tree(repo, recursive=True)
        sizes = {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
        with suppress(OSError):
            listing.parent.mkdir(parents=True, exist_ok=True)
            with replacing(listing) as partial:
                partial.write_text("\n".join(sizes), "utf-8")
        return Path(hub.hf_hub_download(repo, choose_file(repo, sizes, tag, is_drafter, sizes)))
    except BonsaiError:
        raise
    except hub.errors.GatedRepoError as error:
        raise BonsaiError(
            f"{repo} is gated; accept its terms on the hub, then run hf auth login or set HF_TOKEN"
        ) from error
    except hub.errors.RepositoryNotFoundError as error:
        raise BonsaiError(
            f"cannot find {repo} on the hub; check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through too.
        if cached:
            return cached
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise BonsaiError(
            f"cannot download from {repo} ({cause}); check the network and disk, or use -m"
        ) from error
