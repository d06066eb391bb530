"""`quantsweep functions`."""

from orchestrator.cli.common import Json, print_json, print_table


def functions(json: Json = False) -> None:
    """List the functions of the `comb` method, with their ids."""
    from quant.config.functions import MAX_NESTING, POOL, method_label

    if json:
        print_json([{**function._asdict(), "method": method_label(function.name)} for function in POOL])
        return
    print_table(
        ["method", "function", "f(x), x ≥ 0"], ([method_label(f.name), f.name, f.formula] for f in POOL)
    )
    print(
        f'\nAll are mirrored to be odd. Up to {MAX_NESTING} nest, as in "log(sin)"; `auto` picks per layer.'
    )
