"""Writes a small BLIP-2 with random weights. Most other multimodal models need torchvision."""

import random

_WORDS, _PIXELS, IMAGE_TOKENS = 200, 56, 40


def picture(seed):
    from PIL import Image

    return Image.frombytes("RGB", (_PIXELS,) * 2, random.Random(seed).randbytes(3 * _PIXELS**2))


def write_blip(folder):
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unk>", "<image>", "</s>", *(f"w{number}" for number in range(3, _WORDS))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.Blip2Processor(
        hf.BlipImageProcessor(size={"height": _PIXELS, "width": _PIXELS}),
        hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>"),
        IMAGE_TOKENS,
    ).save_pretrained(folder)
    size = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = hf.Blip2Config(
        vision_config={**size, "image_size": _PIXELS, "patch_size": 8},
        qformer_config=size,
        text_config={**size, "model_type": "llama", "vocab_size": _WORDS},
        num_query_tokens=IMAGE_TOKENS,
        image_token_index=1,
    )
    torch.manual_seed(0)
    model = hf.Blip2ForConditionalGeneration(config)
    for parameter in model.parameters():
        if parameter.dim() > 1:  # The usual weights are too small for an image to sway the answer.
            torch.nn.init.normal_(parameter, std=0.15)
    model.save_pretrained(folder)
    return str(folder)
