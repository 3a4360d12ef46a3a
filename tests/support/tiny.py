"""Tiny generated checkpoints: real tokenizers trained on a few lines, and random weights."""

import io
import json

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then it's gone.",
    "In 1969 they'd landed 2 people on the Moon; 12345 watched   closely.",
    "def main(args):\n    return sum(x * 2 for x in args)\n\n",
    "Caf\u00e9 na\u00efve \u4f60\u597d \U0001f600 the other thing that there is, HelloWorld/path",
] * 4
PROBES = [
    "The lazy fox jumps over 12345 dogs, and it's gone.",
    "def main(x):\n    return  x*2\n\n\tthe end",
    "Caf\u00e9 \u4f60\u597d \U0001f600 THEY'D ?  1969 HelloWorld/path\n",
]
TEMPLATE = "{% for m in messages %}<|user|>{{ m['content'] }}<|end|>\n{% endfor %}"
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPLIT_RULES = {
    "qwen2": CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "llama-bpe": CONTRACTIONS
    + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt-4o": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+" + CONTRACTIONS + "?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*" + CONTRACTIONS + "?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
SPLIT_RULES["dbrx"] = SPLIT_RULES["llama-bpe"]
SPLIT_RULES["qwen35"] = CONTRACTIONS + (
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLIT_RULES["deepseek-v3"] = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
VOCABULARY = 416


def write_byte_level(folder, rule):
    tokenizer = Tokenizer(models.BPE(ignore_merges=rule in ("llama-bpe", "tekken")))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule not in SPLIT_RULES)]
    if rule in SPLIT_RULES:
        steps.insert(0, pre_tokenizers.Split(Regex(SPLIT_RULES[rule]), "isolated"))
    if rule == "deepseek-v3":
        first = (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+")
        steps[:0] = [pre_tokenizers.Split(Regex(one), "isolated") for one in first]
    if rule == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    specials, alphabet = ["<|begin|>", "<|end|>", "<|user|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if rule == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def train_sentencepiece(**settings):
    proto = io.BytesIO()
    usual = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2}
    usual |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=proto, **usual | settings)
    return proto.getvalue()


def write_sentencepiece(folder, as_json):
    proto = train_sentencepiece()
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    if not as_json:
        (folder / "tokenizer.model").write_bytes(proto)
        return
    model = sentencepiece.SentencePieceProcessor(model_proto=proto)
    vocab = {model.id_to_piece(id): id for id in range(model.vocab_size())}
    merges = [(t[:i], t[i:]) for t in vocab for i in range(1, len(t)) if t[:i] in vocab and t[i:] in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))


def token_ids(folder, text):
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(text, add_bos=True)


def write_model(folder, model_type="llama", tokenizer="gpt-2", dtype=torch.float32, **settings):
    if model_type == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 256}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {"bos_token_id": 1, "eos_token_id": 2} if "piece" in tokenizer else {"bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **{"vocab_size": VOCABULARY} | sizes | ids | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            gain = weight.dim() == 1 and name.endswith("weight")
            weight.normal_(1.0 if gain else 0.0, 0.3 if weight.dim() == 1 else 0.12)
    model.to(dtype).save_pretrained(folder)
    if "piece" in tokenizer:
        write_sentencepiece(folder, as_json=tokenizer.endswith("json"))
    else:
        write_byte_level(folder, tokenizer)
    return folder


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (content | changes).items() if key not in remove}))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def make_ternary(tensors):
    for weight in tensors.values():
        if weight.dim() == 2:
            weight.copy_(weight.div(weight.std()).round().clamp(-1, 1) / 32)


def split_into_shards(folder):
    tensors, weight_map = load_file(folder / "model.safetensors"), {}
    for number in (1, 2):
        shard, names = f"model-0000{number}-of-00002.safetensors", sorted(tensors)[number - 1 :: 2]
        save_file({name: tensors[name] for name in names}, folder / shard)
        weight_map |= dict.fromkeys(names, shard)
    (folder / "model.safetensors").unlink()
    edit_json(folder / "model.safetensors.index.json", weight_map=weight_map)
