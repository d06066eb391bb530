"""Fitting `comb` (`nlr`, 4 bits), for one function and for all 19, against scoring 2,048 tokens."""

import statistics

import torch

from benchmarks.real import Case, parser
from quant.cache import Cache
from quant.config.functions import POOL
from quant.config.measurement import Measurement
from quant.metrics.latency import timed
from quant.runtime.evaluator import make_evaluator
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.quantizer import layers_of, method_of, quantize_trial
from quant.runtime.session import Session


def main() -> None:
    case = Case(parser(__doc__).parse_args(), 2048)
    session = Session(case.device)
    trials = {f.name: case.trial(method="comb", function=f.name, params="nlr", bits=4)[0] for f in POOL}
    one = trials["asinh"]
    loaded = LoadedModel(one, session.device, session.device_name, Cache(2**33))
    evaluator, original = make_evaluator(one, loaded, case.data), loaded.original
    reference = evaluator.reference()
    model = original.copy(quantize_trial(loaded, one, None)[0].weights)

    def fit(*chosen: str) -> None:
        first, *others = (method_of(loaded, trials[name]) for name in chosen)
        for _ in first.fitted_weights(layers_of(loaded, one), original.weight, others):
            pass

    def seconds(action, repeats: int) -> float:
        return statistics.median(timed(action, session.device) for _ in range(repeats)) / 1000

    budget = seconds(lambda: evaluator.score(Measurement(), model, reference), 3)
    print(
        f"{session.device_name}, {torch.get_num_threads()} threads; scoring 2,048 tokens takes {budget:.2f} s"
    )
    for label, action, repeats, target in [
        ("fitting one function", lambda: fit("asinh"), 3, 1),
        ("the same, with rounding and packing", lambda: quantize_trial(loaded, one, None), 3, None),
        ("fitting all 19 together", lambda: fit(*trials), 1, 8),
    ]:
        taken = seconds(action, repeats)
        aim = f" (target: at most {target})" if target else ""
        print(f"{label}: {taken:.2f} s, ratio {taken / budget:.2f}{aim}")


if __name__ == "__main__":
    main()
