import numpy as np
import torch
from torch.utils.data import DataLoader

from reelqa import open_store
from reelqa.train import QuestionDataset, collate


def test_a_data_loader_gives_the_stores_rows_and_times(tiny):
    data = QuestionDataset("tvqa", tiny.annotations, "val", store=tiny.store, streams=["frames"])
    batch = next(iter(DataLoader(data, batch_size=15, collate_fn=collate))).to("cpu")
    rows, real = batch.contexts["frames"].padded()
    times = batch.contexts["frames"].times.split(real.sum(1).tolist())
    for index, question in enumerate(data.questions):
        moments = question.span[0] + times[index].numpy()
        stored = open_store(tiny.store).read("frames", question.clip)
        assert np.array_equal(rows[index][real[index]], stored[np.round(3 * moments).astype(int)])
        assert moments[0] <= question.span[0] <= question.span[1] <= moments[-1]
    assert not rows[~real].any()
    assert [data.words[word] for word in batch.question.rows[:3]] == ["what", "is", "it"]
    assert data.score(batch.target)["accuracy"] == 1
    assert data.score(torch.zeros(15))["accuracy"] == 0.2
