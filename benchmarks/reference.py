"""The paper's code (EPFL-VILAB/search-over-tokens), doing the work of `Ours` on its best footing.

It needs older libraries than this package, so it runs in a process of its own, which imports nothing of `soto_env`.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from benchmarks.clock import Clock
from benchmarks.presets import FLOW_GUIDANCE, PRIOR_GUIDANCE, PRIOR_ROWS, PROMPT, Search

PACKAGES = ("soto", "flextok", "flextok_ar", "l3m", "ImageReward")

Outputs = dict[str, Tensor]
Remote = Callable[..., tuple[float, Outputs]]


def missing_packages(python: str) -> list[str]:
    """Return those of the reference's packages that an interpreter cannot find."""
    code = f"import importlib.util as u; print(*(name for name in {PACKAGES} if not u.find_spec(name)))"
    return subprocess.run([python, "-c", code], check=True, capture_output=True, text=True).stdout.split()


@contextmanager
def connect(python: str, weights: Path, clock: Clock) -> Iterator[Remote]:
    """Start the reference. The function yielded takes a method of `Reference` and its arguments, and times it."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
    with TemporaryDirectory() as folder:
        letter, pipe = Path(folder, "letter.pt"), subprocess.PIPE
        command = [python, "-m", "benchmarks.reference", str(weights), clock.device, str(clock.threads), str(letter)]
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, env=environment) as worker:

            def wait() -> None:
                assert worker.stdout
                if not worker.stdout.readline():
                    raise ChildProcessError("The reference stopped, with the error above.")

            def call(method: str, *arguments: Any) -> tuple[float, Outputs]:
                assert worker.stdin
                torch.save((method, arguments), letter)
                worker.stdin.write(b"\n")
                wait()
                return torch.load(letter, "cpu", weights_only=True)

            wait()
            yield call


class Reference:
    """On a GPU it runs as shipped. On a CPU it takes its SDPA fallback, and decodes one image at a time: a batch
    becomes one long sequence, whose masked attention costs the square of its length."""

    def __init__(self, weights: Path, device: str) -> None:
        import soto.utils  # noqa: F401 (their beam search would import it on the clock)
        from soto.ar_priors.flextok_wrapper import FlexTokARPrior

        generation = {"replacement": False, "return_probs": True, "cfg_factor": PRIOR_GUIDANCE}
        self.model = FlexTokARPrior({"model_id": str(weights / "prior"), "generation_kwargs": generation}, device)
        self.tokenizer, self.device = self.model._flextok_model, device
        self.verifier = _image_reward(weights / "verifier", device)
        self.batch = 1 if device == "cpu" else 50
        for module in self.tokenizer.modules() if device == "cpu" else ():
            if hasattr(module, "use_flex_attention"):
                module.use_flex_attention = False
            if hasattr(module, "return_materialized_mask"):
                module.return_materialized_mask = True

    def flow(self, tokens: Tensor, lengths: list[int], noise: Tensor, steps: int) -> Outputs:
        latents = []
        for start in range(0, len(tokens), self.batch):
            rows = range(start, min(start + self.batch, len(tokens)))
            data = self.tokenizer._prepare_data_dict_for_detokenization([tokens[None, r, : lengths[r]] for r in rows])
            data["fixed_noise"] = [noise[None, row] for row in rows]
            settings = {"timesteps": steps, "guidance_scale": FLOW_GUIDANCE, "perform_norm_guidance": True}
            with self._autocast():
                data = self.tokenizer.pipeline(data, vae_image_sizes=noise.shape[-1], verbose=False, **settings)
            latents += data[self.tokenizer.pipeline.reconst_write_key]
        return {"latents": torch.cat(latents)}

    def vae(self, latents: Tensor) -> Outputs:
        vae, images = self.tokenizer.vae, []
        for part in latents.split(self.batch):
            with self._autocast():
                images += vae.decode({vae.vae_latents_read_key: list(part.split(1))})[vae.images_reconst_write_key]
        return {"pixels": torch.cat(images)}

    def score(self, images: Tensor) -> Outputs:
        from flextok.utils.demo import batch_to_pil

        pictures = [batch_to_pil(image * 2 - 1) for image in images.split(1)]
        return {"scores": self.verifier.score(pictures, [PROMPT] * len(images))}

    def prior(self, length: int) -> Outputs:
        tokens = self._greedy(torch.zeros(1, 0, dtype=torch.long, device=self.device), 1, PRIOR_ROWS)
        return {"tokens": self._greedy(tokens, length - 1)}

    def probe(self, tokens: Tensor, positions: list[int]) -> Outputs:
        """Predict the tokens at some positions from those before them."""
        return {"tokens": torch.stack([self._greedy(tokens[:, :position], 1)[:, -1] for position in positions], 1)}

    def search(self, settings: dict[str, Any], noise: Tensor) -> Outputs:
        """`noise` has a row for each sample of best-of-N, and otherwise one."""
        from soto.search_algorithms import SearchAlgorithmFactory

        search = Search(**settings)
        config: dict[str, Any] = {"sample": False, "n_samples": search.width, "beam_width": search.width}
        config |= {"candidates_per_beam": search.children, "token_schedule": list(search.schedule)}
        config |= {"lookahead_number": search.ahead, "max_lookahead_step": len(search.schedule) - 1}
        if search.agent == "best-of-n":
            self.model.max_tokens_cfg = search.schedule[-1]
        else:
            self.model.max_tokens_cfg = self.model.generation_kwargs["num_keep_tokens"]
        self.model.decode_tokens = partial(self._decode, noise, search.steps, {})
        algorithm = SearchAlgorithmFactory.create(search.agent.replace("-", "_"), self.model, self.verifier, config)
        result = algorithm.search(PROMPT)
        return {"tokens": result.tokens[0], "scores": result.scores}

    def _decode(self, noise: Tensor, steps: int, known: dict, tokens: Tensor, **_: Any) -> list[Any]:
        """Their `decode_tokens` at their best batch size, with our noise, and spared the winner's second decode."""
        names = list(map(tuple, tokens.tolist()))
        if len(names) == 1 and names[0] in known:
            return [known[names[0]]]
        pictures, decode = [], self.tokenizer.decode
        for part, given in zip(
            tokens.split(self.batch), noise.expand(len(tokens), -1, -1, -1).split(self.batch), strict=True
        ):
            self.tokenizer.decode = partial(self._like_ours, decode, given)
            pictures += type(self.model).decode_tokens(self.model, part, timesteps=steps, guidance_scale=FLOW_GUIDANCE)
        self.tokenizer.decode = decode
        known.update(zip(names, pictures, strict=True))
        return pictures

    def _like_ours(self, decode: Callable[..., Any], noise: Tensor, data_dict: dict[str, Any], **settings: Any) -> Any:
        """Start from `noise`, and add half an 8-bit level, since they truncate pixels where we round."""
        data, key = (
            decode(data_dict | {"fixed_noise": list(noise.split(1))}, **settings),
            self.tokenizer.image_write_key,
        )
        return data | {key: [image + 1 / 255 for image in data[key]]}

    def _greedy(self, tokens: Tensor, count: int, children: int = 1) -> Tensor:
        return self.model.generate_next_tokens(PROMPT, tokens, count, children, sample=False)[0]

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cuda", torch.bfloat16, enabled=self.device != "cpu")


def _image_reward(folder: Path, device: str) -> Any:
    """Return their wrapper, pointed at our files in place of the download that it names."""
    import ImageReward
    from ImageReward.models.BLIP import blip_pretrain, vit
    from soto.verifiers.image_reward_verifier import ImageRewardVerifier

    sizes = json.loads((folder / "config.json").read_text())["vision"]
    width, depth, heads = (sizes[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"))
    blip_pretrain.create_vit = lambda *_: (vit.VisionTransformer(embed_dim=width, depth=depth, num_heads=heads), width)
    os.chdir(folder)
    model = ImageReward.load("ImageReward.pt", device, med_config="med_config.json")
    ImageReward.load = lambda *_, **__: model
    return ImageRewardVerifier({}, device)


def _serve(weights: str, device: str, threads: str, letter: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    torch.set_num_threads(int(threads))
    reference, clock = Reference(Path(weights), device), Clock(device, int(threads))
    print(file=replies, flush=True)
    for _ in sys.stdin:
        method, arguments = torch.load(letter, device, weights_only=True)
        torch.save(clock.time(partial(getattr(reference, method), *arguments)), letter)
        print(file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
