"""Check the `image-reward` verifier against the package of that name, which runs in an environment of its own.

    python parity/image_reward.py --python .venv-parity/bin/python [--weights ImageReward.pt]

Without `--weights`, the package writes a small model with seeded random weights, and both sides load that file.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from soto_env.tasks import Task
from soto_env.verifiers import load_verifier

HERE = Path(__file__).resolve().parent
IMAGES = sorted((HERE.parent / "tests/golden/imagereward-tiny").glob("*.png"))
PROMPTS = [
    "a photo of a red cube",
    "Two BLUE cats, left of a Café!",
    "",
    "a hyperrealistic axolotl 🦎 在水里",
    "a green dog above a yellow bench and " * 8,
]
EXACT, RESIZED = 1e-4, 5e-3  # Resizing on tensors differs from PIL's by up to 2/255 in a few pixels.


def package_scores(python: Path, weights: Path, random: bool, folder: Path) -> dict[str, list[float]]:
    """Return the package's score for each image and prompt."""
    job = {"weights": str(weights), "random": random, "images": list(map(str, IMAGES)), "prompts": PROMPTS}
    (folder / "job.json").write_text(json.dumps(job))
    subprocess.run([python, HERE / "package_scores.py", folder], check=True, stdout=sys.stderr)
    return json.loads((folder / "scores.json").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", type=Path, required=True, help="an interpreter with parity/requirements.txt")
    parser.add_argument("--weights", type=Path, help="the released ImageReward.pt")
    args = parser.parse_args()
    for path in filter(None, (args.python, args.weights)):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    with TemporaryDirectory() as folder:
        weights = args.weights or Path(folder, "ImageReward.pt")
        expected = package_scores(args.python, weights, args.weights is None, Path(folder))
        verifier = load_verifier({"name": "image-reward", "model": str(weights)})

    passed = True
    print(f"{'image':8}{'size':10}{'package scores':20}{'worst error':14}bound")
    for path in IMAGES:
        image = Image.open(path).convert("RGB")
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
        ours = verifier.score(pixels.expand(len(PROMPTS), -1, -1, -1), [Task(prompt) for prompt in PROMPTS])
        theirs = torch.tensor(expected[str(path)])
        error, bound = (ours - theirs).abs().max().item(), EXACT if image.size == (224, 224) else RESIZED
        passed &= error <= bound
        size, span = f"{image.width}x{image.height}", f"{theirs.min():.3f} to {theirs.max():.3f}"
        print(f"{path.name:8}{size:10}{span:20}{error:<14.1e}{bound:.0e}")
    print(f"{'Passed' if passed else 'FAILED'} on {args.weights or 'random weights'}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
