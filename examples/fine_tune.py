"""Fine-tunes a small Qwen3 with transformers' Trainer and Liger, on batches of varying length.

The weights and the tokens are random, so nothing is downloaded. The script does not mention the
plug-in: start it with `inductor-dedup run examples/fine_tune.py`.
"""

import argparse
import json
import tempfile

import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lora", action="store_true", help="train LoRA adapters, with checkpointing")
parser.add_argument("--no-compile", action="store_true")
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--layers", type=int, default=16)
parser.add_argument("--vocabulary", type=int, default=32000)
parser.add_argument("--lengths", type=int, nargs="+", default=[512, 384, 640, 200] * 2)
options = parser.parse_args()

torch.manual_seed(0)
config = transformers.Qwen3Config(
    hidden_size=options.width,
    intermediate_size=3 * options.width,
    num_hidden_layers=options.layers,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=options.width // 8,
    vocab_size=options.vocabulary,
    use_cache=False,
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
if options.lora:
    import peft

    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapters)


def collate(lengths: list[int]) -> dict[str, torch.Tensor]:
    """Two sequences of one step's length. The second ends in padding, which has no labels."""
    [length] = lengths
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(options.vocabulary, (2, length), generator=generator)
    mask = torch.ones_like(tokens)
    mask[1, -length // 8 :] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        use_liger_kernel=True,
        torch_compile=not options.no_compile,
        gradient_checkpointing=options.lora,
        bf16=torch.cuda.is_available(),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, collate, train_dataset=options.lengths)
    trainer.train()

losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
print(json.dumps(losses))
