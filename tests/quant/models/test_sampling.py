import pytest
import torch

from quant.models.sampling import Draft, sample
from tests.architectures import TEXT, marked, random_model

DRAFTS = [Draft([5, 6], 1), Draft([7, 8, 9, 10, 11], 2), Draft([5, 6], 3)]
CACHES = {
    "llama",
    "mistral",
    "qwen3_5_text",
    "gemma3n_text",
    "gemma4_text",
    "gpt_oss",
    "deepseek_v3",
    "lfm2",
    "gpt2",
}


@torch.no_grad()
def plainly(model, draft, length, ends=()):
    """One document, with no cache and no batch."""
    ids = list(draft.prompt)
    chances = torch.rand(length, generator=torch.Generator().manual_seed(draft.seed))
    while len(ids) < length:
        shares = (
            model(torch.tensor([ids]), use_cache=False).logits[0, -1, :200].double().softmax(-1).cumsum(0)
        )
        token = int((shares < chances[len(ids)]).sum())
        ids += [token, *(draft.sequel if token in ends else ())]
    return ids[:length]


@pytest.mark.parametrize("family", marked(TEXT, CACHES))
def test_a_batch_with_its_cache_writes_what_a_plain_loop_does(family):
    model = random_model(family)
    assert sample(model, DRAFTS, 10, (), 200) == [plainly(model, draft, 10) for draft in DRAFTS]


def test_a_document_that_ends_goes_on_with_its_sequel():
    model, draft = random_model(next(iter(TEXT))), Draft([5, 6], 1, [21, 22])
    end = plainly(model, draft, 12)[3]
    (written,) = sample(model, [draft], 12, {end}, 200)
    assert written == plainly(model, draft, 12, {end}) and written[3:6] == [end, 21, 22]
