# 32 tokens in no order. The decoder is one pass, so `quality` changes nothing.
family: titok
options: {model: yucornetto/tokenizer_titok_l32_imagenet}
verifier: image-reward
prompts: sprites-train
quality: {steps: 1, guidance: 1.0, apg: false}
env: {prior: uniform}
