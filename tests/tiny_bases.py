"""Image-to-text models of each family with random weights, and tokenizers trained on a few sentences."""

import json

import torch
import transformers as hub
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests import tiny

FAMILIES = ("smolvlm", "llava", "qwen2_vl")
_SENTENCES = [
    "A pug and a pugnacious dog's hotdog. Two dogs, a cat; one well-known café!",
    "The Dog cannot sit on St. Mark's red star: a Shiba Inu can, in the U.S. at 2.",
    "Describe the image in one short sentence. User: Assistant: USER: ASSISTANT: user assistant",
]
_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT |= {"num_key_value_heads": 2, "initializer_range": 0.2, "bos_token_id": None, "pad_token_id": 0}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
_CONTENT = "{% for c in m['content'] %}{% if c['type'] == 'image' %}IMAGE"
_CONTENT += "{% else %}{{ c['text'] }}{% endif %}{% endfor %}"


def tokenizer(kind, marks=(), size=420, **named):
    """`bytes` is byte-level BPE as in GPT-2. `spaces` is as in Llama 2, with a token for each odd byte."""
    sentences = [*_SENTENCES * 20, *(text for record in tiny.scenes(20) for text in record.captions)]
    special = ["<pad>", "<s>", "</s>", *marks]
    if kind == "bytes":
        inner, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        inner.pre_tokenizer, inner.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=special, initial_alphabet=alphabet)
        inner.train_from_iterator(sentences, trainer)
    else:
        learnt = Tokenizer(models.BPE())
        learnt.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
        )
        learnt.train_from_iterator(
            sentences, trainers.BpeTrainer(vocab_size=size - 256, special_tokens=special)
        )
        state = json.loads(learnt.to_str())["model"]
        vocab = state["vocab"] | {f"<0x{byte:02X}>": len(state["vocab"]) + byte for byte in range(256)}
        inner = Tokenizer(models.BPE(vocab, list(map(tuple, state["merges"])), byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        inner.decoder = decoders.Sequence(steps)
        inner.add_special_tokens(special)
    return hub.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named,
    )


def template(turn, image, answer):
    body = turn.replace("CONTENT", _CONTENT.replace("IMAGE", image))
    return (
        "{% for m in messages %}"
        + body
        + "{% endfor %}{% if add_generation_prompt %}"
        + answer
        + "{% endif %}"
    )


def smolvlm():
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    words = tokenizer("bytes", marks)
    pictures = hub.Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    chat = template(
        "{{ m['role'] | capitalize }}: CONTENT<end_of_utterance>{{ '\\n' }}", "<image>", "Assistant:"
    )
    processor = hub.Idefics3Processor(pictures, words, image_seq_len=4, chat_template=chat)
    text = _TEXT | {"model_type": "llama", "vocab_size": len(words)}
    image = words.convert_tokens_to_ids("<image>")
    return processor, hub.Idefics3Config(
        vision_config=_VISION, text_config=text, image_token_id=image, pad_token_id=0
    )


def llava():
    words = tokenizer("spaces", ["<image>"], image_token="<image>")
    pictures = hub.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    chat = template("{{ m['role'] | upper }}: CONTENT ", "<image>{{ '\\n' }}", "ASSISTANT:")
    processor = hub.LlavaProcessor(
        pictures, words, 8, "default", chat_template=chat, num_additional_image_tokens=1
    )
    text = _TEXT | {"model_type": "llama", "vocab_size": len(words) + 7}  # LLaVA's has rows that no token has
    vision = _VISION | {"model_type": "clip_vision_model"}
    image = words.convert_tokens_to_ids("<image>")
    return processor, hub.LlavaConfig(vision_config=vision, text_config=text, image_token_index=image)


def qwen2_vl():
    marks = [
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ]
    words = tokenizer("bytes", marks)
    pictures = hub.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 84 * 84})
    turn = "<|im_start|>{{ m['role'] + '\\n' }}CONTENT<|im_end|>{{ '\\n' }}"
    chat = template(turn, "<|vision_start|><|image_pad|><|vision_end|>", "<|im_start|>assistant{{ '\\n' }}")
    processor = hub.Qwen2VLProcessor(pictures, words, hub.Qwen2VLVideoProcessor(), chat_template=chat)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    start, end, image, video = words.convert_tokens_to_ids(marks[2:])
    config = hub.Qwen2VLConfig(
        text_config=_TEXT | {"vocab_size": len(words), "rope_parameters": rope, "eos_token_id": 2},
        vision_config={
            "depth": 1,
            "embed_dim": 16,
            "hidden_size": 32,
            "num_heads": 2,
            "initializer_range": 0.2,
        },
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    return processor, config


def write_base(folder, family="smolvlm"):
    processor, config = globals()[family]()
    torch.manual_seed(0)
    hub.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def write_tagger(folder):
    """A SigLIP with random weights, unless it is there."""
    if not folder.exists():
        words, square = tokenizer("bytes"), {"height": 32, "width": 32}
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = sizes | {"max_position_embeddings": 24, "vocab_size": len(words)}
        config = hub.SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 8})
        torch.manual_seed(0)
        for part in (hub.AutoModel.from_config(config), hub.SiglipImageProcessor(size=square), words):
            part.save_pretrained(folder)
    return str(folder)
