# Fine-tunes every weight on prompts and answers. Run it from the checkout's root.
fp4_recipe: fp4
fp4_clip: 0.99

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/sft.jsonl

# This model's 9 heads don't split in two, so further ranks split the batch.
tensor_parallel_degree: 1
max_seq_length: 64
global_batch_size: 4
max_steps: 10
learning_rate: 5e-5
