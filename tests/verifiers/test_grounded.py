"""`grounded` on tiny random models in their released layouts."""

import shutil
import string

import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from toy_world import ToyWorld, toy_world

from soto_agents import Beam
from soto_env import Simulator, SotoError, Task
from soto_env.tasks import Clause, Record
from soto_env.verifiers import load_verifier
from soto_env.verifiers.grounded.colors import Segmenter
from soto_env.verifiers.grounded.detectors import AssumeChecks, load_detector
from soto_env.worlds.sprites.training.art import NOTO_EMOJI, load_glyphs
from soto_env.worlds.sprites.training.scenes import EMPTY, NATURAL, Scenes, make_tiles
from soto_env.worlds.sprites.vocabulary import CLASSES, COLORS

CPU = torch.device("cpu")
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TASKS = [
    Task("a cat", Record("single_object", (Clause("cat"),))),
    Task("two red cars", Record("counting", (Clause("car", 2, "red"),), (Clause("car", 3), Clause("bus")))),
    Task("a blue dog above a hot dog", Record("position", (Clause("hot dog"), Clause("dog", 1, "blue", ("above", 0))))),
]
PIXELS = torch.randint(256, (3, 3, 64, 96), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
IMAGES = PIXELS / 255
SETUPS = {
    "owlvit": {"model": "owlvit"},
    "dino": {"model": "dino", "colors": "clip"},
    "masks": {"model": "owlvit", "colors": "clip", "masks": "sam"},
}


def clip_tokenizer():
    pieces = ["!", *(letter + end for letter in string.ascii_lowercase + "-" for end in ("", "</w>"))]
    vocab = {piece: index for index, piece in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
    return hf.CLIPTokenizer(vocab=vocab, merges=[], pad_token="!")


def dual_config(kind):
    text = TOWER | {"vocab_size": 57, "max_position_embeddings": 40, "bos_token_id": 55, "eos_token_id": 56}
    return kind(text_config=text, vision_config=TOWER | {"image_size": 64, "patch_size": 8}, projection_dim=16)


def owlvit():
    size = {"height": 64, "width": 64}
    return (
        hf.OwlViTForObjectDetection(dual_config(hf.OwlViTConfig)),
        clip_tokenizer(),
        hf.OwlViTImageProcessor(size=size),
    )


def clip():
    processor = hf.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    return hf.CLIPModel(dual_config(hf.CLIPConfig)), clip_tokenizer(), processor


def dino():
    # The model finds the ends of phrases by BERT's ids.
    words = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: "."}
    words |= dict(enumerate(["cat", "car", "bus", "hot", "dog"], 200))
    config = hf.GroundingDinoConfig(
        backbone_config=hf.SwinConfig(embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, out_indices=[1, 2]),
        text_config=hf.BertConfig(vocab_size=1030, **TOWER),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        num_feature_levels=2,
        num_queries=12,
        max_text_len=16,
    )
    tokenizer = hf.BertTokenizer(vocab={words.get(index, f"[unused{index}]"): index for index in range(1030)})
    processor = hf.GroundingDinoImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    return hf.GroundingDinoForObjectDetection(config), tokenizer, processor


def sam():
    vision = {"hidden_size": 16, "mlp_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "window_size": 2}
    frame = {"image_size": 96, "patch_size": 8}
    config = hf.SamConfig(
        vision_config=vision | frame | {"output_channels": 16, "num_pos_feats": 8, "global_attn_indexes": [0]},
        prompt_encoder_config=frame | {"hidden_size": 16},
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
    )
    return hf.SamModel(config), hf.SamImageProcessor(size={"longest_edge": 96}, pad_size={"height": 96, "width": 96})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("grounded")
    for build in (owlvit, clip, dino, sam):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, *others = build()
            for parameter in model.parameters():  # The libraries' initial weights give the same output for any input.
                if parameter.ndim > 1:
                    parameter.data.normal_(std=parameter[0].numel() ** -0.5)
        for part in (model, *others):
            part.save_pretrained(root / build.__name__)
    return root


def spec(models, setup):
    return {"name": "grounded"} | {option: str(models / folder) for option, folder in SETUPS[setup].items()}


def pil(row):
    return Image.fromarray(PIXELS[row].permute(1, 2, 0).numpy())


def their_inputs(folder, **text):
    images = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")(pil(0), return_tensors="pt")
    return {**images, **hf.AutoTokenizer.from_pretrained(folder)(**text, padding=True, return_tensors="pt")}


def corners(boxes):
    return hf.image_transforms.center_to_corners_format(boxes).clamp(0, 1)


def test_owlvit_finds_what_transformers_finds(models):
    inputs = their_inputs(models / "owlvit", text=["a photo of a cat", "a photo of a hot dog"])
    theirs = hf.OwlViTForObjectDetection.from_pretrained(models / "owlvit")(**inputs)
    ours = load_detector(str(models / "owlvit"), CPU, torch.float32).detect(IMAGES[:1], [("cat", "hot dog")])
    torch.testing.assert_close(ours.logits, theirs.logits.mT, atol=0.03, rtol=0)
    torch.testing.assert_close(ours.boxes, corners(theirs.pred_boxes), atol=0.01, rtol=0)


def test_grounding_dino_gives_each_class_its_own_tokens(models):
    inputs = their_inputs(models / "dino", text="hot dog. cat.")
    detector, seen = load_detector(str(models / "dino"), CPU, torch.float32), []
    detector._model.register_forward_pre_hook(lambda model, args: seen.append(args[0]))
    ours = detector.detect(IMAGES[:1], [("hot dog", "cat", "hot dog")])
    torch.testing.assert_close(seen[0], inputs["pixel_values"], atol=0.04, rtol=0)
    # With random weights, one grey level can change which boxes are proposed.
    theirs = hf.GroundingDinoForObjectDetection.from_pretrained(models / "dino")(**inputs | {"pixel_values": seen[0]})
    hot_dog, cat = theirs.logits[..., 1:3].amax(-1), theirs.logits[..., 4]
    torch.testing.assert_close(ours.logits, torch.stack([hot_dog, cat, hot_dog], 1), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.boxes, corners(theirs.pred_boxes), atol=1e-4, rtol=0)


def test_masks_are_those_of_transformers_within_the_box(models):
    processor = hf.SamProcessor(hf.AutoImageProcessor.from_pretrained(models / "sam", backend="pil"))
    inputs = processor(pil(1), input_boxes=[[[36.0, 12.0, 66.0, 42.0]]], return_tensors="pt")
    output = hf.SamModel.from_pretrained(models / "sam")(inputs.pixel_values, input_boxes=inputs.input_boxes.float())
    masks = processor.post_process_masks(output.pred_masks, inputs.original_sizes, inputs.reshaped_input_sizes)
    theirs = masks[0][0, output.iou_scores.argmax(), 12:42, 36:66]
    box = torch.tensor([[36 / 96, 12 / 64, 66 / 96, 42 / 64]])
    ours = Segmenter.load(str(models / "sam"), CPU, torch.float32)(IMAGES, torch.tensor([1]), box, 30)[0, 0]
    assert 0.1 < theirs.float().mean() < 0.9
    assert (ours == theirs).float().mean() > 0.995


@pytest.mark.parametrize("setup", SETUPS)
def test_a_score_does_not_depend_on_its_batch(models, setup):
    verifier = load_verifier(spec(models, setup))
    alone = torch.cat([verifier.score(image[None], [task]) for image, task in zip(IMAGES, TASKS, strict=True)])
    torch.testing.assert_close(verifier.score(IMAGES.repeat(3, 1, 1, 1), TASKS * 3), alone.repeat(3), atol=1e-4, rtol=0)
    assert (verifier.score(IMAGES.roll(1, 0), TASKS) != alone).all()


def test_masks_change_only_colours_and_are_charged(models):
    masked = load_verifier(spec(models, "masks"))
    plain = load_verifier(spec(models, "masks") | {"masks": None})
    assert (masked.score(IMAGES, TASKS) == plain.score(IMAGES, TASKS)).tolist() == [True, False, False]
    assert masked.flops > plain.flops > load_verifier(spec(models, "owlvit")).flops > 0


@pytest.mark.parametrize("setup", SETUPS)
def test_bfloat16_gives_float32_scores(models, setup):
    scores = load_verifier(spec(models, setup), dtype=torch.bfloat16).score(IMAGES, TASKS)
    assert scores.dtype == torch.float32
    assert ((scores > 0) & (scores < 1)).all()


@pytest.mark.parametrize("setup", SETUPS)
def test_nothing_is_left_on_the_cpu(models, setup):
    verifier = load_verifier(spec(models, setup), "meta", torch.bfloat16)
    with AssumeChecks():
        scores = verifier.score(IMAGES.to("meta"), TASKS)
    assert (scores.device.type, scores.shape) == ("meta", (3,))


@pytest.mark.parametrize("setup", SETUPS)
def test_it_runs_a_search(models, setup):
    simulator = Simulator(toy_world(max_length=4), verifier=spec(models, setup))
    answers = Beam().search(simulator, TASKS[1:], budget=8)
    images = simulator.draw(TASKS[1:], [answer.seed for answer in answers], [answer.tokens for answer in answers])
    expected = load_verifier(spec(models, setup)).score(images, TASKS[1:])
    assert [answer.score for answer in answers] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_record_too_long_for_grounding_dino_is_refused(models):
    with pytest.raises(SotoError, match="reads 16 at most"):
        load_verifier(spec(models, "dino")).check(Task("", Record("long", (Clause("hot " * 14),))))


@pytest.mark.parametrize(("option", "message"), [("model", "OWL-ViT or a Grounding DINO"), ("masks", "must be a SAM")])
def test_another_kind_of_model_is_refused(models, option, message):
    with pytest.raises(SotoError, match=f"{message}, but its type is 'clip'"):
        load_verifier(spec(models, "owlvit") | {option: str(models / "clip")})


def test_a_missing_tensor_is_refused(models, tmp_path):
    folder = shutil.copytree(models / "owlvit", tmp_path / "owlvit")
    state = load_file(folder / "model.safetensors")
    del state["box_head.dense0.bias"]
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(SotoError, match=r"box_head\.dense0\.bias is missing"):
        load_verifier({"name": "grounded", "model": str(folder)})


@pytest.mark.hub
@pytest.mark.skipif(not NOTO_EMOJI.is_file(), reason="needs fonts-noto-color-emoji")
def test_the_released_owlvit_prefers_the_matching_sprite_scene():
    classes, looks = torch.full((2, 9), EMPTY), torch.full((2, 9), NATURAL)
    classes[0, [3, 5]] = torch.tensor([CLASSES.index("car"), CLASSES.index("clock")])
    classes[1, [0, 4, 5, 8]] = CLASSES.index("clock")
    looks[0, 3] = COLORS.index("blue")
    images = (Scenes(classes, looks, torch.tensor([1, 1])).render(make_tiles(load_glyphs())) + 1) / 2
    blue_car = Record("position", (Clause("clock"), Clause("car", 1, "blue", ("left of", 0))))
    red_car = Record("position", (Clause("clock"), Clause("car", 1, "red", ("right of", 0))))
    four, two = (Record("counting", (Clause("clock", n),), (Clause("clock", n + 1),)) for n in (4, 2))
    verifier = load_verifier("grounded:model=google/owlvit-base-patch32")
    right, wrong = (verifier.score(images, [Task("", r) for r in pair]) for pair in ([blue_car, four], [red_car, two]))
    assert (right > wrong + 0.05).all(), (right, wrong)


def test_where_no_record_is_required_only_a_record_loads_and_costs_the_detector(models, monkeypatch):
    monkeypatch.setattr(ToyWorld, "prepare", lambda _, task: task)  # It would add a record.
    plain = Task("a sunset")

    def flops(verifier, task):
        simulator = Simulator(toy_world(), verifier)
        simulator.score(simulator.start([task]))
        return simulator.ledger.flops

    absent = {"name": "grounded", "model": str(models / "absent"), "required": False}
    assert load_verifier(absent).explain(IMAGES[:1], [plain]) == (0, [()])
    with pytest.raises(SotoError, match="absent"):
        load_verifier(absent).check(TASKS[0])

    optional, eager = absent | {"model": str(models / "owlvit")}, load_verifier(f"grounded:model={models / 'owlvit'}")
    assert flops(optional, plain) == flops(absent, plain)
    assert flops(optional, TASKS[0]) == flops(eager, TASKS[0]) > flops(optional, plain) + eager.flops / 2
    scores = load_verifier(optional).score(IMAGES[:2], [plain, TASKS[1]])
    assert scores.tolist() == pytest.approx([0, eager.score(IMAGES[1:2], TASKS[1:2]).item()])
