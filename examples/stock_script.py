"""An ordinary PaddleNLP training script. It knows nothing of FP4: only its config does.

paddle-fp4 run examples/stock_script.py examples/stock_config.json
"""

import sys
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
import paddle
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments, set_seed
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM


@dataclass
class ModelArguments:
    hidden_size: int = 256
    num_hidden_layers: int = 2
    max_seq_length: int = 64


class Text(paddle.io.Dataset):
    def __init__(self, length):
        self.length = length
        self.tokens = np.frombuffer("".join(topics.values()).encode(), "uint8").astype("int64")

    def __len__(self):
        return (len(self.tokens) - 1) // self.length

    def __getitem__(self, index):
        window = self.tokens[index * self.length :][: self.length + 1]
        return {"input_ids": window[:-1], "labels": window[1:]}


def main():
    parser = PdArgumentParser((ModelArguments, TrainingArguments))
    if len(sys.argv) > 1 and sys.argv[1].endswith(".json"):
        model_args, training_args = parser.parse_json_file_and_cmd_lines()
    else:
        model_args, training_args = parser.parse_args_into_dataclasses()
    set_seed(training_args.seed)

    degree = max(training_args.tensor_parallel_degree, 1)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=model_args.hidden_size,
        intermediate_size=3 * model_args.hidden_size,
        num_hidden_layers=model_args.num_hidden_layers,
        num_attention_heads=4,
        seq_length=model_args.max_seq_length,
        tensor_parallel_degree=degree,
        tensor_parallel_rank=training_args.tensor_parallel_rank,
        sequence_parallel=training_args.sequence_parallel and degree > 1,
    )
    trainer = Trainer(
        LlamaForCausalLM(config), args=training_args, train_dataset=Text(model_args.max_seq_length)
    )
    trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
    trainer.save_model(merge_tensor_parallel=degree > 1)


if __name__ == "__main__":
    main()
