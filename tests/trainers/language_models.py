"""Hugging Face's Trainer on tiny random language models. Nothing here knows of fusepass.

python language_models.py MODEL [WORD ...] prints each step's loss, that of an evaluation, and the
peak memory of the last step and the evaluation, as a multiple of the logits' bytes.
"""

import json
import sys
import tempfile

import torch
import transformers as hf

MODEL, GIVEN = sys.argv[1], sys.argv[2:]
WORDS, BATCH, TOKENS, STEPS = 32000, 4, 512, 4
torch.manual_seed(0)
IDS = torch.randint(3, WORDS, (BATCH * STEPS, TOKENS))
LABELS = IDS.masked_fill(torch.rand(IDS.shape) < 0.3, -100)
EXAMPLES = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]


def model():
    """Without dropout, whose random numbers differ once it is compiled."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "vocab_size": WORDS, "initializer_range": 0.2}
    if MODEL == "causal":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
    if MODEL == "masked":
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return hf.BertForMaskedLM(hf.BertConfig(**sizes, **dropout))
    if MODEL == "gpt2":
        dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(n_embd=16, n_layer=1, n_head=1, vocab_size=WORDS, **dropout)
        )
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 1}
    config = hf.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


class LastStep(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == STEPS - 1:
            trainer.evaluate()  # so that it is compiled
            profile.start()


def peak_bytes():
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def trainer_in(folder):
    settings = {
        **{"max_steps": STEPS, "learning_rate": 0.5, "optim": "sgd", "use_cpu": True},
        **{"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH},
        **{"logging_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True},
        "bf16": "bfloat16" in GIVEN,
        "torch_compile": "compile" in GIVEN,
        "gradient_checkpointing": "checkpointing" in GIVEN,
        "label_smoothing_factor": 0.1 if "smoothing" in GIVEN else 0.0,
    }
    network, data = model(), {"train_dataset": EXAMPLES, "eval_dataset": EXAMPLES[:BATCH]}
    if "lora" in GIVEN:
        import peft

        network = peft.get_peft_model(
            network, peft.LoraConfig("CAUSAL_LM", init_lora_weights=False)
        )
    if "accuracy" in GIVEN:
        data["preprocess_logits_for_metrics"] = lambda logits, _: logits.argmax(-1)
        data["compute_metrics"] = lambda found: {"right": (found[0] == found[1]).mean()}
    if MODEL == "seq2seq":
        shifted = network.prepare_decoder_input_ids_from_labels(LABELS)
        for example, ids in zip(EXAMPLES, shifted, strict=True):
            example["decoder_input_ids"] = ids
    if "sft" in GIVEN:
        import datasets
        import trl
        from tokenizers import Tokenizer, models

        words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, "pad"))
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="pad", eos_token="end"
        )
        texts = datasets.Dataset.from_dict({"input_ids": IDS.tolist()})
        config = trl.SFTConfig(folder, **settings)
        data = {"train_dataset": texts, "eval_dataset": texts.take(BATCH)}
        return trl.SFTTrainer(network, config, processing_class=tokenizer, **data)
    return hf.Trainer(network, hf.TrainingArguments(folder, **settings), **data)


with tempfile.TemporaryDirectory() as output:
    trainer, profile = trainer_in(output), torch.profiler.profile(profile_memory=True)
    trainer.add_callback(LastStep())
    trainer.train()
    evaluation = trainer.evaluate()["eval_loss"]
    profile.stop()
curve = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
logit_bytes = BATCH * TOKENS * WORDS * (2 if "bfloat16" in GIVEN else 4)
print("curve", json.dumps([*curve, evaluation, peak_bytes() / logit_bytes]))
