"""GenEval 1 and 2, COCO captions and DreamBench++: where their publishers keep them, and their layouts."""

import json
import re
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from soto_env.errors import SotoError
from soto_env.prompts.files import read_lines, read_text
from soto_env.tasks import Task

COCO_CAPTIONS = "annotations/captions_val2014.json"
COCO_FILES = ("annotations_trainval2014.zip", "captions_val2014.json")
COCO_PROMPTS = 300  # The SoTo paper takes this many from the start of those files.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")


@dataclass(frozen=True)
class Source:
    """A published file, pinned by its `checksum`, or else by a commit in its `url`.

    Attributes:
        example: A prompt in the benchmark's style, by which a world can refuse the benchmark before its download.
    """

    url: str
    checksum: str | None
    licence: str
    example: str
    unpack: bool = False


SOURCES = {
    "geneval": Source(
        "https://raw.githubusercontent.com/djghosh13/geneval/af4902f/prompts/evaluation_metadata.jsonl",
        "sha256:5c48e0813e812e3c373fa5c8ed07a8f0a483be30272b4427b0559c8048e67c13",
        "MIT",
        "a photo of a bench",
    ),
    "geneval2": Source(
        "https://raw.githubusercontent.com/facebookresearch/GenEval2/a6e82d2289e8d418f27f0adee77908b07060eea3/geneval2_data.jsonl",
        "sha256:09233adbc9f877fba205f1a20efa4a8640e7e62a91dfd55893562bed8a928e43",
        "CC BY-NC 4.0, for non-commercial use only",
        "a red car and two dogs",
    ),
    # COCO's own host name has no valid certificate. This is the same bucket.
    "coco": Source(
        "https://s3.amazonaws.com/images.cocodataset.org/annotations/annotations_trainval2014.zip",
        "md5:0a379cfc70b0e71301e0f377548639bd",
        "see https://cocodataset.org/#termsofuse",
        "A man rides a wave on a surfboard at sunset.",
    ),
    "dreambench++": Source(
        "https://huggingface.co/datasets/yuangpeng/dreambench_plus/resolve/459b06499fad3dac842c4b1f7a053fb3328d91c7/data.zip",
        None,
        "see https://github.com/yuangpeng/dreambench_plus",
        "A watercolor painting of a fox resting in an autumn forest",
        unpack=True,
    ),
}
NAMES = {name: name for name in SOURCES} | {"coco-all": "coco"}  # Each named set, with its source.


def fetch(name: str) -> Path:
    """Return a named benchmark's file or folder in the cache. The network is used only if it is not there."""
    import pooch
    from huggingface_hub import cached_assets_path

    source, cache = SOURCES[name], cached_assets_path("soto_env", name)
    file, folder = cache / source.url.rpartition("/")[2], cache / "unpacked"
    if source.unpack and folder.is_dir():
        return folder
    if not file.exists():
        print(f"Fetching {name} into {cache}. Licence: {source.licence}.", file=sys.stderr)
    try:
        pooch.retrieve(source.url, source.checksum, file.name, cache)
        if source.unpack:
            _unpack(file, folder)
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise SotoError(
            f"Cannot download {name} from {source.url}: {error!s:.160}. The path of a local copy also works."
        ) from error
    return folder if source.unpack else file


def is_coco(path: Path) -> bool:
    """Whether a file is an archive, or a JSON object with annotations, as COCO publishes its captions."""
    if path.suffix.lower() != ".json":
        return path.suffix.lower() == ".zip"
    text = read_text(path)
    return bool(re.match(r"\s*{", text)) and '"annotations"' in text and '"image_id"' in text


def read_coco(path: Path) -> Iterator[Task]:
    """Read each image's first caption, in order of image id, from a captions file or the archive that holds it."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                text = read_text(path, lambda: archive.open(COCO_CAPTIONS))
        else:
            text = read_text(path)
        captions = {entry["image_id"]: entry["caption"].strip() for entry in json.loads(text)["annotations"][::-1]}
        return (Task(captions[image], origin=f"{path}, image {image}") for image in sorted(captions))
    except SotoError:
        raise
    except OSError as error:
        raise SotoError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile, zlib.error) as error:
        raise SotoError(
            f"{path} does not hold COCO's captions ({type(error).__name__}: {error!s:.80}). "
            "Your own prompts go in a .txt, .csv or .json file, and DreamBench++ in an unpacked folder."
        ) from error


def find_dreambench(folder: Path) -> Path | None:
    """Return the folder with DreamBench++'s `captions/` and `images/`, if it is this one or one inside it."""
    found = (captions.parent for pattern in ("captions", "*/captions") for captions in sorted(folder.glob(pattern)))
    return next((root.resolve() for root in found if (root / "images").is_dir()), None)


def read_dreambench(root: Path) -> Iterator[Task]:
    """Read `captions/CATEGORY/NN.txt`, whose first line names the subject, with `images/CATEGORY/NN.jpg`."""
    for path in sorted((root / "captions").rglob("[!.]*.txt")):
        name = path.relative_to(root / "captions")
        images = [root / "images" / name.with_suffix(suffix) for suffix in IMAGE_SUFFIXES]
        if not (image := next(filter(Path.is_file, images), None)):
            raise SotoError(f"The reference image {images[0]} does not exist.")
        for task in list(read_lines(path))[1:]:
            yield replace(task, reference=image, tag=name.parent.name or None)


def _unpack(file: Path, folder: Path) -> None:
    """Unpack whole or not at all, and drop the archive, so that a damaged one is fetched again."""
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, zipfile.ZipFile(file) as archive:
            archive.extractall(draft := Path(scratch, folder.name))
            if not folder.exists():  # Another command may have been quicker.
                draft.rename(folder)
    finally:
        file.unlink(missing_ok=True)
