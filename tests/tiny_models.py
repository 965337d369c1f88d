"""Hugging Face models of a few thousand random weights, with a tokenizer that needs no download."""

import torch

from tests.harness import SAMPLE

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def make_tokenizer(directory, template=TEMPLATE, adds="<s> $A"):
    """Saves a tokenizer with a token for each byte, which adds special tokens as `adds` says."""
    import tokenizers
    import transformers

    rules = tokenizers.ByteLevelBPETokenizer()
    rules.train_from_iterator([], 258, special_tokens=["<s>", "</s>"], show_progress=False)
    rules._tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=adds, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=rules._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(directory)
    return directory


def make(directory, kind="llama", seed=0, **settings):
    import tokenizers
    import transformers  # a top-level import would add seconds to every test run

    rules = tokenizers.ByteLevelBPETokenizer()
    rules.train([str(SAMPLE / "val.jsonl")], 301, special_tokens=["</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=rules._tokenizer,
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATE,
    )
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **SIZES | ids | settings)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(
        directory, max_shard_size="60KB"
    )
    tokenizer.save_pretrained(directory)
    return directory
