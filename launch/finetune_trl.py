"""Fine-tune SmolLM2-135M under TRL with sharded weights and Muon, from the hub's files to an export.

    torchrun --standalone --nproc-per-node 2 launch/finetune_trl.py [--steps N] [--out FOLDER]

It needs `pip install trl`, and downloads the model from huggingface.co. Run it again with more steps, on any
number of ranks, and it goes on from its last checkpoint.
"""

import argparse
import os

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

from distopt.demo.text import Corpus
from distopt.integrations.transformers import DistoptTrainer


class ShardedSFTTrainer(DistoptTrainer, SFTTrainer):
    pass


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--tokens", type=int, default=64, help="the longest example")
parser.add_argument("--batch", type=int, default=6, help="examples for each update, over all ranks")
parser.add_argument("--out", default="smollm2-tuned")
args = parser.parse_args()
batch, rest = divmod(args.batch, int(os.environ["WORLD_SIZE"]))
if rest:
    parser.error("--batch must be a multiple of the number of ranks.")

corpus, on_gpus = Corpus(), torch.cuda.is_available()
passages = [corpus.decode(part) for part in corpus.train.split(400)]
config = SFTConfig(
    args.out,
    max_steps=args.steps,
    max_length=args.tokens,
    per_device_train_batch_size=batch,
    learning_rate=1e-4,
    logging_steps=1,
    save_total_limit=1,
    bf16=on_gpus,
    use_cpu=not on_gpus,
    disable_tqdm=True,
    report_to="none",
)
trainer = ShardedSFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    config,
    train_dataset=Dataset.from_dict({"text": passages}),
    processing_class=AutoTokenizer.from_pretrained(args.model),
    # The preset `zero3`, with Muon for the hidden matrices. The learning rate comes from the arguments.
    strategy={"sharded": {"stage": 3}, "optimizer": {"name": "muon", "adjust_lr_fn": "match_rms_adamw"}},
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out) if os.path.isdir(args.out) else None)
trainer.save_model()  # from_pretrained(args.out) reads this.
