"""What the bundled world can draw, and where. The order of each tuple is fixed by the shipped weights."""

from typing import get_args

from soto_env.tasks import Relation

CLASSES = (
    "airplane", "apple", "backpack", "banana", "baseball bat", "baseball glove", "bear", "bed", "bench", "bicycle",
    "bird", "boat", "book", "bottle", "bowl", "broccoli", "bus", "cake", "car", "carrot", "cat", "cell phone",
    "chair", "clock", "computer keyboard", "computer mouse", "couch", "cow", "cup", "dining table", "dog", "donut",
    "elephant", "fire hydrant", "fork", "frisbee", "giraffe", "hair drier", "handbag", "horse", "hot dog", "kite",
    "knife", "laptop", "microwave", "motorcycle", "orange", "oven", "parking meter", "person", "pizza",
    "potted plant", "refrigerator", "sandwich", "scissors", "sheep", "sink", "skateboard", "skis", "snowboard",
    "spoon", "sports ball", "stop sign", "suitcase", "surfboard", "teddy bear", "tennis racket", "tie", "toaster",
    "toilet", "toothbrush", "traffic light", "train", "truck", "tv", "tv remote", "umbrella", "vase", "wine glass",
    "zebra",
)  # fmt: skip
COLORS = ("red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white")
RELATIONS: tuple[Relation, ...] = get_args(Relation)

MAX_OBJECTS = 4
GRID = 3  # A scene is GRID x GRID cells, numbered row by row, each with one object at most.
CELLS = GRID * GRID
CELL_SIZE = 32  # Pixels.
