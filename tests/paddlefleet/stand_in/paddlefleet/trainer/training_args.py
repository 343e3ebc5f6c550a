from dataclasses import asdict, dataclass


@dataclass
class TrainingArguments:
    output_dir: str
    gradient_accumulation_steps: int = 1
    fp8: str | None = None

    def __post_init__(self):
        self.sharding = []

    def to_sanitized_dict(self):
        return asdict(self)
