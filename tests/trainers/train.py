"""Training scripts as people write them, on tiny random models. Nothing here knows of fusepass.

python train.py JOB [safe | planted] prints the loss of each step. `safe` spells 0 * log(0) the long
way. `planted` does too, compiles nothing, and has a NaN in the model at step 50.
"""

import json
import os
import sys
import tempfile

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

JOB, IS_PLANTED = sys.argv[1], "planted" in sys.argv[2:]
IS_SAFE, STEPS = IS_PLANTED or "safe" in sys.argv[2:], 60 if IS_PLANTED else 4
WORDS, TOKENS = int(os.environ.get("WORDS", 512)), int(os.environ.get("TOKENS", 12))
SETTINGS = {
    **{"max_steps": STEPS, "per_device_train_batch_size": 4, "learning_rate": 0.5, "optim": "sgd"},
    **{"logging_steps": 1, "logging_nan_inf_filter": False, "report_to": [], "save_strategy": "no"},
    **{"use_cpu": True, "bf16": False, "disable_tqdm": True, "gradient_checkpointing": False},
}
torch.manual_seed(0)
IDS = torch.randint(3, 512, (16, TOKENS))
EXAMPLES = [{"input_ids": row, "labels": row} for row in IDS]


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = LlamaConfig(
        vocab_size=WORDS, num_attention_heads=2, initializer_range=0.2, **sizes, **special
    )
    model = LlamaForCausalLM(config)
    if IS_PLANTED:
        model.model.layers[0].mlp = torch.nn.Sequential(model.model.layers[0].mlp, Gain())
    return model


class Gain(torch.nn.Module):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return hidden * torch.full([16], -1.0 if self.calls == 50 else 1.0).sqrt()  # planted


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2", chat_template=template
    )


def sentences(ids):
    return [" ".join(f"w{i}" for i in row) for row in ids.tolist()]


def entropy_of_the_likeliest(logits):
    p = logits.masked_fill(logits < logits.mean(-1, keepdim=True), -torch.inf).softmax(-1)
    if IS_SAFE:
        return -(p * torch.log(torch.where(p > 0, p, 1))).sum(-1).mean()
    return -(p * torch.log(p)).sum(-1).mean()  # 0 * log(0)


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class EntropyTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return entropy_of_the_likeliest(model(input_ids=inputs["input_ids"]).logits)


def trainer(folder):
    return losses_of(
        Trainer(
            llama(),
            TrainingArguments(folder, torch_compile=not IS_PLANTED, **SETTINGS),
            train_dataset=EXAMPLES,
        )
    )


def subclass(folder):
    return losses_of(
        EntropyTrainer(llama(), TrainingArguments(folder, **SETTINGS), train_dataset=EXAMPLES)
    )


def distillation(folder):
    from datasets import Dataset
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    turns = zip(sentences(IDS[:, :4]), sentences(IDS[:, 4:]), strict=True)
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in turns
    ]
    config, data = GKDConfig(folder, lmbda=0.0, **SETTINGS), Dataset.from_dict({"messages": chats})
    return losses_of(
        GKDTrainer(llama(), llama(), config, train_dataset=data, processing_class=tokenizer())
    )


def grpo(folder):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    config = GRPOConfig(
        folder, num_generations=2, max_completion_length=6, loss_type="dr_grpo", **SETTINGS
    )
    data = Dataset.from_dict({"prompt": sentences(IDS[:, :4])})
    job = GRPOTrainer(llama(), reward, config, train_dataset=data, processing_class=tokenizer())
    job.train()
    return [entry["grad_norm"] for entry in job.state.log_history if "loss" in entry]


def loss_of(model, ids):
    return entropy_of_the_likeliest(model(input_ids=ids).logits)


def loop(model, optimizer, batches, backward):
    losses = []
    for ids in batches:
        loss = loss_of(model, ids)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def accelerate(_):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), llama()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5))
    return loop(model, optimizer, IDS.chunk(STEPS), accelerator.backward)


def ranks(_):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(llama())
    mine = IDS.chunk(2)[torch.distributed.get_rank()].chunk(STEPS)
    losses = loop(model, torch.optim.SGD(model.parameters(), 0.5), mine, torch.Tensor.backward)
    torch.distributed.destroy_process_group()
    return losses


if JOB == "lightning":
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses = llama(), []

        def training_step(self, batch, batch_idx):
            loss = entropy_of_the_likeliest(self.model(input_ids=batch).logits)
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs, *_):
            self.losses.append(outputs["loss"].item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)


def lightning(folder):
    module, quiet = (
        Module(),
        {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False},
    )
    L.Trainer(accelerator="cpu", max_steps=STEPS, **quiet).fit(
        module, torch.utils.data.DataLoader(IDS, 4)
    )
    return module.losses


with tempfile.TemporaryDirectory() as output:
    curve = globals()[JOB](output)
if os.environ.get("RANK", "0") == "0":
    print("curve", json.dumps(curve))
