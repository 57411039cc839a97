import numpy as np
import pytest
import torch
from torch.testing import assert_close

from reelqa.models import MODELS, ModelConfig, build, check_model
from reelqa.streams.batch import Example, InputSequence, collate
from tests.support import ROOT


@pytest.mark.parametrize("name", [*MODELS, f"{ROOT}/examples/pooling_model.py:Pooling"])
def test_every_model_satisfies_the_contract(name):
    before = torch.get_rng_state()
    check_model(name, **({} if name == "linear" else {"width": 8}))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "withheld"),
    [
        ("tvqa", ("frames",)),
        ("dual-stream", ("subtitles", "frames")),
        ("hme", ()),
        ("image-qa", ("grid",)),
    ],
)
def test_loss_ignores_padded_choices(name, withheld):
    config = ModelConfig(model=name, options={"width": 4}, withheld=withheld, vocabulary_size=9)
    model, rng = build(config).eval(), np.random.default_rng(0)

    def create_text():
        return InputSequence(rng.integers(9, size=rng.integers(1, 5)))

    def compute_losses(examples):
        batch = collate(examples).to("cpu")
        return model.losses(model(batch), batch)

    examples = [
        Example(create_text(), [create_text() for _ in range(n)], {}, n - 1) for n in (2, 5, 3)
    ]
    assert_close(
        compute_losses(examples), torch.cat([compute_losses([example]) for example in examples])
    )
