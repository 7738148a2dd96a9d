# Downloads SigLIP twice and OWL-ViT, which take most of the time.
title: Pretrained verifiers in sprites
description: Best-of-N under verifiers that were trained on photographs. At budget 1 it is a plain sample.
base:
  world: sprites
  agent: best-of-n
  prompts:  # The first eight colour-binding and position prompts of sprites-test.
    - a photo of a blue bottle and a white vase
    - a photo of a yellow skis and a purple oven
    - a photo of a brown boat and a green bird
    - a photo of a brown spoon and a brown car
    - a photo of a green computer keyboard and a blue bench
    - a photo of a red bed and a purple broccoli
    - a photo of a red traffic light and a brown cake
    - a photo of a pink teddy bear and a green vase
    - a photo of a computer keyboard right of a sheep
    - a photo of a sink below a snowboard
    - a photo of a traffic light left of an umbrella
    - a photo of a cat below a cake
    - a photo of a baseball bat right of a scissors
    - a photo of a kite left of a bottle
    - a photo of a wine glass right of a suitcase
    - a photo of a truck below an umbrella
grid:
  search by:
    siglip (transformers): {verifier: siglip}
    siglip (open_clip): {verifier: {name: siglip, model: timm/ViT-B-16-SigLIP}}
    grounded (OWL-ViT): {verifier: {name: grounded, model: google/owlvit-base-patch32}}
  budget: [1, 6.5]
  seed: [0, 1, 2]
