"""`cifar-train` and `cifar-test`: prompts for one object of CIFAR-10's classes.

The sets share no prompt, no template and no pair of class and colour. The free phrasings are model-written.
"""

from soto_env.tasks import Clause, Record, Task

SETS = ("cifar-train", "cifar-test")

# For each class, the colours that it is asked for in training and in the test.
COLORS = {
    "airplane": ("red green black", "yellow blue white"),
    "car": ("yellow blue brown white", "red green black"),
    "bird": ("red green brown white", "yellow blue black"),
    "cat": ("brown", "black white"),
    "deer": ("white", "brown"),
    "dog": ("black white", "brown"),
    "frog": ("brown yellow", "green red"),
    "horse": ("black", "brown white"),
    "ship": ("yellow blue black", "red green white"),
    "truck": ("green brown black white", "red yellow blue"),
}
TEMPLATES = (("a picture of {}", "an image of {}", "a snapshot of {}", "{}, photographed"), ("a photo of {}", "{}"))

# For each class, free phrasings for training and for the test.
PHRASES = {
    "airplane": (
        "a jet climbing into the sky; a small propeller plane; an airliner at the gate; a fighter jet in flight; "
        "an old biplane; a plane landing at dusk",
        "a passenger plane above the clouds; an aircraft on the runway; a jet against a clear sky",
    ),
    "car": (
        "a sedan in a parking lot; a vintage automobile; a race car on a track; a convertible by the sea; "
        "a small hatchback; the front of a new car",
        "a sports car on the street; a family car in a driveway; an automobile seen from the side",
    ),
    "bird": (
        "a sparrow on the ground; a parrot among leaves; an ostrich in a field; a robin on a fence; "
        "a bird with spread wings; the head of an emu",
        "a songbird perched on a branch; a little bird in the grass; a heron standing in water",
    ),
    "cat": (
        "a kitten on a blanket; a cat staring at the camera; a sleeping cat; a fluffy Persian cat; "
        "a cat sitting by a window; a stray cat outdoors",
        "a tabby cat on a sofa; the face of a kitten; a house cat lying on the floor",
    ),
    "deer": (
        "a fawn in tall grass; an elk on a hillside; a doe at the edge of a wood; a grazing deer; "
        "a reindeer in the snow; a deer looking back",
        "a stag with antlers; a deer in the forest; a young deer in a meadow",
    ),
    "dog": (
        "a puppy on a carpet; a dog running on a lawn; a small terrier; a spaniel with long ears; "
        "a dog with its tongue out; a chihuahua",
        "the face of a puppy; a dog sitting in the garden; a fluffy lapdog",
    ),
    "frog": (
        "a toad on the ground; a frog in a pond; a spotted frog; a frog on a rock; a bullfrog in the mud; "
        "a tiny frog up close",
        "a tree frog on a leaf; a toad among dead leaves; a frog sitting in the grass",
    ),
    "horse": (
        "a pony in a paddock; a stallion rearing; a rider on a horse; a mare beside a fence; the head of a horse; "
        "a horse on a beach",
        "a horse galloping across a field; a racehorse seen from the side; a horse grazing in a pasture",
    ),
    "ship": (
        "a cargo ship in port; a speedboat on a lake; a ferry crossing a bay; a fishing boat; a warship at sea; "
        "a yacht at anchor",
        "a cruise ship on the ocean; a boat on calm water; a container ship at sea",
    ),
    "truck": (
        "a delivery truck in town; a garbage truck; a lorry with a long trailer; a dump truck at a building site; "
        "a tow truck; a moving truck parked outside",
        "a fire engine; a semi truck on the highway; a big lorry seen from the front",
    ),
}


def prompt_set(name: str) -> list[Task]:
    """Return one of `SETS`, with the tags `class`, `color` and `free`."""
    split, tasks = SETS.index(name), []
    for kind, colors in COLORS.items():
        for color in (None, *colors[split].split()):
            phrase = f"{color} {kind}" if color else kind
            noun = f"{'an' if phrase[0] in 'aeiou' else 'a'} {phrase}"
            record = Record("color" if color else "class", (Clause(kind, color=color),))
            tasks += [Task(template.format(noun), record) for template in TEMPLATES[split]]
        tasks += [Task(prompt, Record("free", (Clause(kind),))) for prompt in PHRASES[kind][split].split("; ")]
    return tasks
