"""Reads a model's folder, for `train`, `inspect`, `export` and a Trainer's teacher.

From the files upward:

- `saves` finds which files make up the weights, and `weight_files` reads them as they are stored.
- `weights` merges the ranks' shards, and gives every weight Hugging Face's shape.
- `stored` checks those tensors against `architecture`, which lists what the config calls for.
- `building` fills a library's model with them, and `tokenizer` finds the model's tokenizer.
"""
