from harness.numpy_ops import NumpyOps
from tests.optim.calls import assert_same, every_call, results


def test_the_optimizers_kernels_give_the_cpus_bits(anywhere):
    cpu, device = NumpyOps(), anywhere.other
    for number, (op, inputs, options) in enumerate(every_call()):
        # The step writes into its inputs, so those are compared too.
        placed = {name: device.upload(array) for name, array in inputs.items()}
        got = {name: device.download(x) for name, x in (device.run(op, placed, **options) | placed).items()}
        device.check_margins()
        assert_same(got, results(cpu.run, op, inputs, options), f"call {number}, {op}")
        anywhere.calls += 1
