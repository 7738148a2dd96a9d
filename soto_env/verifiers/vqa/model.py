"""The probability that an image-text model gives the right answer to each question about an image."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.models.loading import load_pretrained, reading
from soto_env.tasks import Question
from soto_env.verifiers.backbones.preprocess import resize
from soto_env.verifiers.backbones.transformers_models import PROCESSOR
from soto_env.verifiers.vqa.queries import Chat, Prefix, Query

SETTINGS = ("config.json", PROCESSOR, "tokenizer_config.json", ("tokenizer.json", "tokenizer.model", "vocab.json"))
OPTIONAL = (
    *PROCESSOR,
    "video_preprocessor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
)
PROBE = Question("Is there a red circle in the middle of this image?")
PROBE_SIZE = 256


class Answerer:
    """Runs a transformers image-text model. Images are resized to `size` pixels a side, unless that is None.

    Attributes:
        shares_image: Whether an image's questions all continue one pass over it. Otherwise each takes a whole pass.
    """

    def __init__(self, model: Any, chat: Chat, size: int | None) -> None:
        self._model, self._chat, self._size = model, chat, size
        # Logits in half precision would tie. The copy also unties the head from the input embeddings.
        self._head = model.get_output_embeddings()
        for name, parameter in list(self._head.named_parameters(recurse=False)):
            setattr(self._head, name, nn.Parameter(parameter.float(), requires_grad=False))
        side = size or PROBE_SIZE
        probe = self._prefix(torch.linspace(0, 1, 3 * side * side).view(1, 3, side, side))
        self._measure(probe, chat.queries(PROBE)[0])

    @classmethod
    def load(cls, source: str, size: int | None, device: torch.device, dtype: torch.dtype) -> Self:
        """Load a repository or folder. A model of the wrong kind is refused before its weights are downloaded."""
        licence = "Apache-2.0" if source.startswith(("Qwen/Qwen3-VL-", "HuggingFaceTB/SmolVLM")) else None
        folder = hub.fetch(source, SETTINGS, optional=OPTIONAL, licence=licence)
        from transformers import AutoModelForImageTextToText, AutoProcessor

        with reading(folder):
            processor = AutoProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            if not (hasattr(processor, "image_processor") and getattr(processor, "chat_template", None)):
                raise SotoError(
                    f"{source} cannot answer questions: it must be an image-text model with a chat template."
                )
            # SmolVLM and Idefics would enlarge a small image and then read it as 17 tiles.
            processor.image_processor.do_image_splitting = False
            chat = Chat(processor)
        folder = hub.fetch(source, [*SETTINGS, hub.WEIGHTS], licence=licence)
        model = load_pretrained(AutoModelForImageTextToText, folder, device, dtype)
        with reading(folder):
            return cls(model, chat, size)

    def flops(self, questions: Sequence[Question]) -> float:
        """Return the cost of putting these questions to one image."""
        queries = self._queries(questions)
        text = sum(self._token_flops * len(q.ids) + self._head_flops * (len(q.ids) - q.start) for q in queries)
        return self._image_flops * (1 if self.shares_image else len(queries)) + text

    def logprobs(self, images: Tensor, questions: Sequence[Sequence[Question]]) -> list[Tensor]:
        """Return, for image b, the log-probability of the right answer to each of `questions[b]`, in float32."""
        queries = [self._queries(asked) for asked in questions]
        groups = defaultdict(list)
        for row, own in enumerate(queries):
            groups[len(own)].append(row)
        found: dict[int, Tensor] = {}
        for count, rows in groups.items():
            turns = list(zip(*(queries[row] for row in rows), strict=True))
            passes = self._shared_passes if count > 1 and self.shares_image else self._whole_passes
            columns = map(_right_answers, passes(self._prefix(images[rows]), turns), turns)
            found.update(zip(rows, torch.stack(list(columns), 1), strict=True))
        results = []
        for row, asked in enumerate(questions):
            parts = found[row].split([len(self._chat.queries(question)) for question in asked])
            results.append(torch.stack([part.logsumexp(0) for part in parts]).clamp(max=0))
        return results

    def _queries(self, questions: Sequence[Question]) -> list[Query]:
        return list(chain.from_iterable(map(self._chat.queries, questions)))

    def _prefix(self, images: Tensor) -> Prefix:
        images = resize(images, self._size, self._size) if self._size else images
        visual, tokens = self._chat.prefix((255 * images).round().clamp(0, 255).to(torch.uint8))

        def place(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            device, dtype = self._model.device, self._model.get_input_embeddings().weight.dtype
            return {name: t.to(device, dtype if t.is_floating_point() else None) for name, t in inputs.items()}

        return place(visual), place(tokens)

    def _whole_passes(self, prefix: Prefix, turns: Sequence[Sequence[Query]]) -> Iterator[Tensor]:
        """For each turn, which has a query for each image, yield the logits [B, answer's token, V]."""
        visual, tokens = prefix
        length = tokens["input_ids"].shape[1] - 1
        for turn in turns:
            ids, places = self._pad(turn)
            # Masks and token types say the same of every token of a question as of its first.
            source = torch.arange(length + ids.shape[1], device=ids.device).clamp(max=length)
            inputs = {name: tensor[:, source] for name, tensor in tokens.items()}
            inputs["input_ids"][:, length:] = ids
            yield self._run(places + length, **visual, **inputs, use_cache=False).logits

    def _shared_passes(self, prefix: Prefix, turns: Sequence[Sequence[Query]]) -> Iterator[Tensor]:
        """Yield what `_whole_passes` does, from one pass over the images and a copy of its KV cache for each turn."""
        visual, tokens = prefix
        inputs = {name: tensor[:, :-1] for name, tensor in tokens.items()}
        seen = self._run(inputs["input_ids"][:, :0], **visual, **inputs, use_cache=True)
        name = "cache" if "cache" in seen else "past_key_values"  # transformers renamed it.
        for turn in turns:
            ids, places = self._pad(turn)
            yield self._run(places, input_ids=ids, use_cache=True, **{name: copy.deepcopy(seen[name])}).logits

    def _pad(self, turn: Sequence[Query]) -> tuple[Tensor, Tensor]:
        """Return ids [B, L], and the positions [B, A] that predict answers. Padding comes last, so needs no mask."""
        length, answer = max(len(q.ids) for q in turn), max(len(q.ids) - q.start for q in turn)
        ids = [[*q.ids, *q.ids[-1:] * (length - len(q.ids))] for q in turn]
        places = [[min(q.start + step, length - 1) for step in range(answer)] for q in turn]
        return torch.tensor(ids, device=self._model.device), torch.tensor(places, device=self._model.device)

    def _run(self, places: Tensor, **inputs: Any) -> Any:
        """Call the model, with logits only at `places` [B, A]."""

        def select(head: nn.Module, args: tuple[Tensor]) -> Tensor:
            return args[0].take_along_dim(places[..., None], 1).float()

        with self._head.register_forward_pre_hook(select):
            return self._model(**inputs)

    @torch.no_grad()
    def _measure(self, probe: Prefix, query: Query) -> None:
        """Count FLOPs on real passes, as these models branch on their inputs, and test whether sharing is exact."""

        def counted(query: Query) -> tuple[Tensor, float]:
            # The counter does not see into every fused attention kernel.
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                (logits,) = self._whole_passes(probe, [[query]])
            return logits, counter.get_total_flops()

        length = query.start + 1
        short, long = Query(query.ids[:length], length - 1, ()), Query(query.ids[:length] * 2, 2 * length - 1, ())
        (expected, short_flops), (_, long_flops) = counted(short), counted(long)
        self._head_flops = 2.0 * self._head.weight.numel()
        self._token_flops = (long_flops - short_flops) / length
        self._image_flops = short_flops - length * self._token_flops - self._head_flops
        try:
            (shared,) = self._shared_passes(probe, [[short]])
        except (ValueError, TypeError, KeyError, RuntimeError):  # The model cannot continue from its cache alone.
            self.shares_image = False
        else:
            tolerance = 1e-3 if self._model.get_input_embeddings().weight.dtype == torch.float32 else 0.1
            self.shares_image = bool((shared - expected).std() < tolerance * expected.std())


def _right_answers(logits: Tensor, turn: Sequence[Query]) -> Tensor:
    """Return the log of each query's summed probability of its answers [B], given logits [B, answer's token, V]."""
    count, length = max(len(query.answers) for query in turn), logits.shape[1]
    padded = [[*query.answers, *[()] * (count - len(query.answers))] for query in turn]
    ids = torch.tensor([[[*a, *[-1] * (length - len(a))] for a in row] for row in padded], device=logits.device).mT
    answers = (logits.log_softmax(-1).gather(2, ids.clamp(min=0)).masked_fill(ids < 0, 0)).sum(1)
    return answers.masked_fill(ids[:, 0] < 0, -torch.inf).logsumexp(1)
