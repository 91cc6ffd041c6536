import numpy as np

from lmkiln.modeling.data.loader import micro_batches
from support import new_run
from support.training import trainer


def test_length_warm_up_cuts_the_same_windows_into_shorter_rows(tmp_path):
    plain = trainer(new_run(tmp_path))
    short = trainer(new_run(tmp_path, name="b", train={"length_warmup": {"start": 5, "increment": 4, "steps": 6}}))
    lengths = []
    for step in range(1, 9):
        (inputs,) = micro_batches(short.data.batches.batch(step), 16, short.dist)
        assert (
            max(part["tokens"].numel() for part in micro_batches(short.data.batches.batch(step), 3, short.dist))
            <= 3 * 16
        )
        counted = inputs["targets"] >= 0
        assert inputs["tokens"][counted].tolist() == plain.data.batches.batch(step).tokens.ravel().tolist()
        assert inputs["targets"][counted].tolist() == plain.data.batches.batch(step).targets.ravel().tolist()
        lengths.append(counted.shape[1])
    assert lengths == [5, 5, 9, 9, 13, 13, 16, 16]


def test_documents_are_numbered_where_they_start(tmp_path):
    own = trainer(new_run(tmp_path, model={"mask_documents": True, "context": 400}))
    batch = own.data.batches.batch(1)
    assert (np.diff(batch.by_token["documents"]) == (batch.tokens[:, :-1] == 2)).all()
    assert batch.by_token["documents"].max() >= 2
