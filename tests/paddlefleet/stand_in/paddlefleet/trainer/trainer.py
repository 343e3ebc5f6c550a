import paddle


class Trainer:
    def __init__(self, model, args):
        self.model, self.args, self.callbacks = model, args, []

    def add_callback(self, callback):
        self.callbacks.append(callback)

    def train(self, resume_from_checkpoint=None):
        self.model(paddle.ones([4, 32]))[0].sum().backward()

    def save_model(self, output_dir=None):
        raise NotImplementedError("the stand-in saves nothing")
