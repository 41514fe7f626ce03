"""`-hf REPO[:PACK]`: finds the model in a Hugging Face repository and downloads it once."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bonsai_run.errors import BonsaiError, UsageError

_NOT_A_MODEL = re.compile(r"mmproj|dspark|dflash|[-.]b?f(16|32)\.gguf$", re.IGNORECASE)
_PACK = re.compile(r"[-.]((?:PT|P)?Q[0-9]_[^.]*)\.gguf$", re.IGNORECASE)


def _label(file: str) -> str:
    """What follows the colon to choose this file."""
    return match[1] if (match := _PACK.search(file)) else file


def choose_file(repo: str, files: Iterable[str], pack: str) -> str:
    models = sorted(file for file in files if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file))
    matches = [file for file in models if pack.lower() in ("", file.lower(), _label(file).lower())]
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise BonsaiError(f"{repo} holds no GGUF model that can be run; Bonsai's repositories end in -gguf")
    labels = [_label(file) for file in models]
    choices = [label if labels.count(label) == 1 else file for file, label in zip(models, labels, strict=True)]
    problem = "holds several models" if matches else f"has no {pack} file"
    raise BonsaiError(f"{repo} {problem}; choose with -hf {repo}:PACK from {', '.join(choices)}")


def download(name: str, show_progress: bool) -> Path:
    repo, _, pack = name.partition(":")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo):
        raise UsageError(f"-hf takes OWNER/REPO or OWNER/REPO:PACK, not {name!r}")
    try:
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError as error:
        raise BonsaiError('-hf needs the `hub` extra: run `pip install ".[hub]"` in the checkout') from error
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not show_progress:
        disable_progress_bars()

    cached: Path | None = None
    folder = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
    files = {file.name: file for file in sorted(folder.glob("*/*.gguf"), key=lambda file: file.lstat().st_mtime)}
    with suppress(BonsaiError):
        cached = files[choose_file(repo, files, pack)]
    if cached and cached.exists() and (pack or hub.constants.HF_HUB_OFFLINE):  # else only the hub knows the choices
        return cached
    try:
        return Path(hub.hf_hub_download(repo, choose_file(repo, hub.list_repo_files(repo), pack)))
    except BonsaiError:
        raise
    except hub.errors.RepositoryNotFoundError as error:
        raise BonsaiError(f"cannot find {repo} on the hub; check the name, or set HF_TOKEN if it is private") from error
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if cached and cached.exists():
            return cached
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise BonsaiError(f"cannot download from {repo} ({cause}); check the network and disk, or use -m") from error
