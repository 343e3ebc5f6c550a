import argparse
import dataclasses


class PdArgumentParser(argparse.ArgumentParser):
    def __init__(self, dataclass_types):
        super().__init__()
        self.dataclass_types = dataclass_types

    def common_parse(self, args, return_remaining_strings):
        raise NotImplementedError("a YAML file goes to parse_dict")

    def parse_dict(self, args, return_unknown_ars=False):
        names = {cls: {field.name for field in dataclasses.fields(cls)} for cls in self.dataclass_types}
        parsed = tuple(cls(**{key: args[key] for key in own & args.keys()}) for cls, own in names.items())
        return (*parsed, set(args).difference(*names.values())) if return_unknown_ars else parsed
