"""Prints the loss of each model folder on one sentence, in a process that cannot import paddle_fp4."""

import json
import sys

sys.modules["paddle_fp4"] = None

import paddle  # noqa: E402
from paddlenlp.transformers import AutoModelForCausalLM  # noqa: E402
from paddlenlp.utils import downloader  # noqa: E402

downloader.DOWNLOAD_CHECK = True
tokens = paddle.to_tensor([list(b"the statement is ")])
losses = []
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.eval()
    losses.append(model(tokens[:, :-1], labels=tokens[:, 1:])[0].item())
print(json.dumps(losses))
