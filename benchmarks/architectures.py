"""Every causal architecture that both transformers and llama.cpp's converter know, as a tiny generated model.

Each is calibrated, converted, matched with its statistics, quantized, and run by llama.cpp. Results are kept in the
work folder, so that a run can be resumed.
"""

# ruff: noqa: E402
import argparse
import inspect
import json
import logging
import math
import os
import re
import shutil
import signal
import sys
import warnings
from pathlib import Path

from peer import converter, program

os.environ["TQDM_DISABLE"] = "1"
os.environ["PATH"] += os.pathsep + str(program("llama-perplexity").parent)
sys.path[:0] = [
    str(Path(__file__).parents[1] / "tests/support"),
    str(converter().parent),
    str(converter().parent / "gguf-py"),
]

import conversion
import gguf
import tiny
import torch
import transformers
from tokenizers import Tokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tensorroll_cli as tensorroll
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration import calibrate
from tensorroll_cli.calibration.llama_perplexity import run_program
from tensorroll_cli.statistics.references import MeasuredRef

WIDTH, LEAST_MATCHED, MOST_WEIGHTS, MOST_SECONDS = 128, 0.99, 30e6, 120
SIZES = {
    WIDTH: "hidden_size n_embd d_model embedding_size hidden_size_global",
    4 * WIDTH: "intermediate_size ffn_dim ffn_hidden_size n_inner intermediate_size_mlp dense_intermediate_size "
    "prefix_dense_intermediate_size",
    256: "max_position_embeddings n_positions n_ctx max_seq_len",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank sliding_window",
    32: "head_dim kv_lora_rank v_head_dim qk_nope_head_dim qk_rope_head_dim linear_key_head_dim linear_value_head_dim "
    "global_head_dim hidden_size_per_layer_input mamba_d_head mamba_head_dim mamba_chunk_size chunk_size",
    16: "mamba_d_state ssm_state_size",
    8: "mamba_n_heads mamba_num_heads",
    4: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_key_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_nextn_predict_layers mtp_num_hidden_layers num_kv_shared_layers bos_token_id",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
"""By value, the settings that make a model small. Each config takes those that it has."""
OWN = {
    "gpt2 gpt-sw3": {"n_ctx": 256},
    "gemma3_text": {"sliding_window_pattern": 2},
    "cohere2": {"rotary_pct": 1.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8, "intermediate_size": 2 * WIDTH},
    "falcon": {"num_kv_heads": 1},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH, "head_dim": 32, "key_multiplier": 0.4, "mlp_multipliers": [0.9, 0.6]},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2 lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dots1": {"n_shared_experts": 1},
    "dots1 exaone_moe minimax_m2": {"scoring_func": "sigmoid"},
    "hunyuan_v1_moe": {"moe_intermediate_size": [4 * WIDTH] * 4, "num_shared_expert": [1] * 4, "moe_topk": [2] * 4},
    "minimax_m2": {"rotary_dim": 16},
    "ernie4_5_moe": {"moe_num_shared_experts": 0},
}
"""What the real checkpoints of some families state, and their configs' defaults do not."""
NAMED_TOKENS = ["<|endoftext|>", "<|observation|>", "[gMASK]", "<|startoftext|>", "<unk>"]
"""The converter looks these up."""


def small_config(model_type: str) -> transformers.PreTrainedConfig:
    kind = transformers.CONFIG_MAPPING[model_type]
    known = {*inspect.signature(kind).parameters, *kind.attribute_map}
    settings = {name: value for value, names in SIZES.items() for name in names.split() if name in known}
    for types, own in OWN.items():
        settings |= own if model_type in types.split() else {}
    return kind(**settings | {"eos_token_id": 1, "pad_token_id": None})


def generate(model_type: str, folder: Path, pieces: bool) -> None:
    config = small_config(model_type)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("these settings do not make it small")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, 0.05)
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder)
    tiny.write_byte_level(folder, "gpt-2")
    if pieces:
        tiny.write_sentencepiece(folder, as_json=False)
        tiny.write_sentencepiece(folder, as_json=True)
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(NAMED_TOKENS)
    tokenizer.add_special_tokens([f"<spare{id}>" for id in range(tokenizer.get_vocab_size(), tiny.VOCABULARY)])
    tokenizer.save(path)
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


def convert(folder: Path, output: Path) -> None:
    """In this process, as it takes long to start. It knows pre-tokenizers by a hash, so a toy's must be named."""
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    kind = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    kind.no_mtp = kind.supports_mtp_export  # transformers generates no draft block.
    kind(folder, gguf.LlamaFileType.MOSTLY_BF16, output, eager=True).write()


def run(path: Path, text: Path) -> float:
    said = run_program(path, "-f", text, "-c", 32, "--chunks", 2, "-t", 1, "--no-warmup")
    return float(re.findall(r"PPL = (\S+)", said)[0])


def outcome(model_type: str, work: Path) -> str:
    folder, source, stats, small, text = (work / name for name in ("model", "in.gguf", "m.stats", "out.gguf", "text"))
    text.write_text("\n".join(tiny.CORPUS))
    running, step = tensorroll.RunOptions(threads=1, backend="cpu"), "generating"
    try:
        for pieces in (False, True):  # The converter demands SentencePiece of some families.
            step = "generating"
            generate(model_type, folder, pieces)
            step = "the converter"
            try:
                convert(folder, source)
                break
            except Exception:
                if pieces:
                    raise
        step = "llama.cpp, on the converter's own file"
        before = run(source, text)
        step = "tensorroll calibrate"
        tensorroll.calibrate(folder, stats, running=running)
        step = "tensorroll quantize"
        plan = tensorroll.plan(source, tensorroll.Budget(type="Q5_0"), tensorroll.PlanOptions(stats=stats), running)
        tensorroll.run(plan, small, running=running)
        step = "llama.cpp, on our file"
        if not 0.8 < (after := run(small, text)) / before < 1.25:
            raise ValueError(f"perplexity went from {before} to {after}")
        step = "matching"
        matrices = {
            one.source.name: math.prod(one.shape)
            for one in open_model(source).description("read").parameters
            if one.role.matrix
        }
        references = {name: plan.tensors[name].guide for name in matrices}
        missed = [
            name
            for name, reference in references.items()
            if not (isinstance(reference, MeasuredRef) and reference.matches)
        ]
        if (share := 1 - sum(map(matrices.__getitem__, missed)) / sum(matrices.values())) < LEAST_MATCHED:
            kinds = dict.fromkeys(re.sub(r"blk\.\d+\.|#.*", "", name) for name in missed)
            raise ValueError(f"{share:.1%} of matrix weights; not {', '.join(kinds)}")
    except Exception as error:
        if arguments.traceback:
            logging.getLogger().critical(model_type, exc_info=True)
        said = re.sub(r"\S*llama-perplexity failed: (\S+ E )?|/\S*/|\w+\.gguf: ", "", str(error))
        return f"{step}: {' '.join(said.split())[:200] or type(error).__name__}"
    return f"passed, {share:.1%} matched"


def too_long(*_: object) -> None:
    raise TimeoutError(f"it took over {MOST_SECONDS} s")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("work", type=Path)
parser.add_argument("types", nargs="*", help="run only these, again")
parser.add_argument("--traceback", action="store_true")
arguments = parser.parse_args()
warnings.simplefilter("ignore")
logging.disable(logging.ERROR)
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
signal.signal(signal.SIGALRM, too_long)
calibrate.SEQUENCES, calibrate.LENGTH = 8, 16
arguments.work.mkdir(parents=True, exist_ok=True)
kept = arguments.work / "results.json"
results = json.loads(kept.read_text()) if kept.exists() else {}
shared = [name for name, kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if kind in conversion.TEXT_MODEL_MAP]
for name in arguments.types or shared:
    if arguments.types or name not in results:
        signal.alarm(MOST_SECONDS)
        results[name] = outcome(name, arguments.work)
        signal.alarm(0)
        kept.write_text(json.dumps(results, indent=1))
    print(f"| {name} | {results[name]} |", flush=True)
print(f"{sum(one.startswith('passed') for one in results.values())} of {len(results)} passed.")
