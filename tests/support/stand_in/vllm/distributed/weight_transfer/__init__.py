"""The weights travel in a file, in place of NCCL."""

import tempfile
from collections import namedtuple

from safetensors.torch import save_file

ParamMeta = namedtuple("ParamMeta", "name dtype shape")


class WeightSource:
    def iter_full(self):
        raise NotImplementedError


class WeightTransferTrainerFactory:
    @classmethod
    def trainer_init(cls, init_info, *, client, source):
        sender = cls()
        sender.client = client
        sender.source = source
        client.init_weight_transfer_engine(init_info._asdict())
        return sender

    def send_weights(self):
        weights = dict(self.source.iter_full())
        assert self.source.metadata == [(name, weight.dtype, weight.shape) for name, weight in weights.items()]
        with tempfile.TemporaryDirectory() as folder:
            save_file(weights, f"{folder}/weights")
            self.client.start_weight_update()
            self.client.update_weights({"file": f"{folder}/weights"})
            self.client.finish_weight_update()

    def shutdown(self):
        self.client = None
