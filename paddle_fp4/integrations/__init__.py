"""The libraries that users train with: what each holds, their Trainer, and the patches that reach it."""
