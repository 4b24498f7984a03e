"""The default recipe: a pretrained vision-language model, the *base*, with a LoRA adapter on its text model.

The job, in the order in which it runs:

    settings.py, plan.py    the options, and what each photo will teach
    preflight.py            what is checked before Ray starts
    recipe.py               the stages. Start here.
    captions.py             what is taken from the user's captions
    spec.py                 what is cached of a photo, and how cached rows become batches

The model:

    model.py, config.py     what `raycap.load` returns, and its `model.json`
    prior.py                the user's captions that hold a photo's caption to their wording
    generation.py           beam search, with constraints where they are needed
    captioner.py            the base with its adapter, as the losses and the searches see it
    lora.py                 the adapter
    network.py              the `AutoModelForImageTextToText` itself
    processor.py            its `AutoProcessor` and chat template

A base runs on one of two *paths*, which give the same logits, and `loading.py` chooses. `batched.py` calls
transformers' own `forward` and cache, on what `tower.py` has made of each photo. `shared_prefix.py` is faster
still, since a photo's captions share their prompt. `cpu_tower.py` and `cpu_text_model.py` have faster code
for SmolVLM on a CPU.

Nothing calls `generate`: constrained search needs each step's scores, and ranks the beams in its own way.
"""
