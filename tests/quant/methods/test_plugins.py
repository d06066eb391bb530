"""The example in docs/plugins.md, taken from the page, and faults that the contract must catch in it."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from orchestrator import SweepSpec, load_results, run_sweep
from quant import quantize, save_quantized
from quant.config.catalog import method_info
from quant.errors import InputError
from quant.testing import CHECKS, check_method

PAGE = (Path(__file__).parents[3] / "docs" / "plugins.md").read_text()
METHOD, CONTRACT_TEST = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.S)[1]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays the example out as pip would."""

    def forget():
        method_info.cache_clear()
        sys.modules.pop("powers", None)

    def install(source=METHOD):
        site = tmp_path / "site"
        (info := site / "powers-1.0.dist-info").mkdir(parents=True, exist_ok=True)
        ((group, points),) = tomllib.loads(block("toml"))["project"]["entry-points"].items()
        (info / "entry_points.txt").write_text(f"[{group}]\npowers = {points['powers']}\n")
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: powers\nVersion: 1.0\n")
        (site / "powers.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        forget()

    yield install
    forget()


def test_the_page_lists_every_check():
    assert [check for check in CHECKS if f"`{check}`" not in PAGE] == []


@pytest.mark.parametrize("check", CHECKS)
def test_the_example_passes_its_own_test(install, check):
    install()
    exec(CONTRACT_TEST, page := {})
    page["test_contract"](check)


QUANTIZE = "    def quantize(self, job):\n"
RESTORE = "    def restore(self):\n"
FAULTS = [
    ("product_is_that_of_the_restored_matrix", "-size, size", "size, -size"),
    (
        "product_is_that_of_the_restored_matrix",
        RESTORE,
        f"    def forward(self, x, bias=None):\n        return super().forward(x)\n\n{RESTORE}",
    ),
    ("codes_are_really_packed", "self.base = base", "self.base, self.unpacked = base, codes"),
    ("extreme_rows_stay_finite", "size = self.largest *", "size = self.largest**2 / self.largest *"),
    (
        "conv1d_layers_are_quantized",
        QUANTIZE,
        f"{QUANTIZE}        job = job.__class__(job.layer, job.weight.flip(0), 4)\n",
    ),
    (
        "awkward_widths_are_quantized_or_named",
        QUANTIZE,
        f"{QUANTIZE}        import quant.errors as e\n        raise e.UnsupportedError('no')\n",
    ),
    ("the_original_is_untouched", "job.weight.abs().amax", "job.weight.abs_().amax"),
    ("it_is_repeatable", "exponent.nan_to_num(7)", "(exponent + torch.rand(exponent.shape)).nan_to_num(7)"),
]


@pytest.mark.parametrize("check, right, wrong", FAULTS, ids=[fault[0] for fault in FAULTS])
def test_the_contract_catches_a_fault(install, check, right, wrong):
    assert right in METHOD
    install(METHOD.replace(right, wrong))
    with pytest.raises(AssertionError, match=f"powers fails {check}"):
        check_method("powers", only=check)


def test_an_edit_makes_a_new_trial(install):
    install()
    before = method_info("powers").version
    install(METHOD.replace("1.6", "1.75"))
    assert method_info("powers").version != before


@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_example_runs_in_a_sweep(install, in_process, llama_dir, text_file, tmp_path):
    install()
    sources = {
        "models": [str(llama_dir)],
        "datasets": [str(text_file)],
        "eval": {"window": 32, "max_tokens": 64},
    }
    (spec := tmp_path / "spec.yaml").write_text(yaml.safe_dump(sources) + block("yaml"))
    run_sweep(SweepSpec.from_file(spec), results=tmp_path / "results", in_process=in_process, workers=1)
    rows = load_results(tmp_path / "results").query("method == 'powers'")
    assert sorted(rows.params) == ["fixed", "fixed_base=2.0"]
    assert set(rows.status) == {"ok"}
    assert rows.kl_divergence.nunique() == 2
    assert rows.bits_per_weight.between(4.4, 4.5).all()


def test_the_example_exports_as_a_plain_checkpoint_only(install, llama_dir, tmp_path):
    install()
    model = quantize(transformers.AutoModelForCausalLM.from_pretrained(llama_dir), "powers")
    with pytest.raises(InputError, match=r"PowersWeight.*the hf format"):
        save_quantized(model, tmp_path / "out")
    save_quantized(model, tmp_path / "out", format="hf")
    ids = torch.arange(8)[None]
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(plain(ids).logits, model(ids).logits)
