import numpy as np
import pytest

from calib.data import as_loader
from calib.errors import CalibWarning, DataError
from tests.data.helpers import all_labels, joined, ramp, recorded, spec

pytestmark = pytest.mark.slow
X = ramp(10, 2)
TEXTS = ["a", "a b c", "c b"]
PADDED = [[[1, 0, 0], [1, 1, 1], [1, 1, 0]], [[1, 0, 0], [1, 2, 3], [3, 2, 0]]]
SPECS = [spec(name, "N", "T", dtype="int64") for name in ("attention_mask", "input_ids")]


@pytest.fixture
def datasets():
    import datasets

    return datasets


@pytest.fixture
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "b": 2, "c": 3}, unk_token="[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", model_input_names=["input_ids", "attention_mask"]
    )


def tokens(data):
    return [[x.tolist() for x in batch.inputs] for batch in recorded(data, *SPECS)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("format", [None, "numpy", "torch"])
def test_a_dataset_holds_samples(datasets, streaming, format):
    dataset = datasets.Dataset.from_dict({"label": range(10), "x": X})
    dataset = dataset.to_iterable_dataset() if streaming else dataset
    loader = as_loader(dataset.with_format(format), batch_size=4)
    assert (loader.batch_size, loader.num_batches) == (4, None if streaming else 3)
    assert np.array_equal(joined(loader), X)
    assert all_labels(loader) == list(range(10))


def test_columns_are_bound_by_name_and_the_rest_reported(datasets, tokenizer):
    texts = datasets.Dataset.from_dict({"text": TEXTS})
    dataset = texts.map(lambda rows: tokenizer(rows["text"], padding=True), batched=True)
    with pytest.warns(CalibWarning, match=r"unused: \['text'\]"):
        assert tokens(dataset) == [PADDED]


def test_a_transform_tokenizes_each_batch(datasets, tokenizer):
    def tokenize(rows):
        return tokenizer(rows["text"], padding=True)

    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    assert tokens(as_loader(dataset, transform=tokenize)) == [PADDED]
    assert tokens(dataset.with_transform(tokenize)) == [PADDED]
    assert tokens(as_loader({"text": TEXTS}, transform=tokenize)) == [PADDED]


@pytest.mark.parametrize("kind", [None, "np", "pt"])
def test_tokenizer_output_is_data_or_a_batch(tokenizer, kind):
    encoding = tokenizer(TEXTS, padding=True, return_tensors=kind)
    assert tokens(encoding) == [PADDED]
    assert tokens([encoding, encoding]) == [PADDED, PADDED]


def test_unpadded_tokens_are_padded_or_drawn_singly(datasets, tokenizer):
    encoding = tokenizer(TEXTS)
    dataset = datasets.Dataset.from_dict(dict(encoding))
    for data in (encoding, dataset, dataset.with_format("numpy")):
        with pytest.raises(DataError, match=r"padding=True.*batch_size=1"):
            tokens(data)
        singly = tokens(as_loader(data, batch_size=1))
        assert [ids for _, ids in singly] == [[[1]], [[1, 2, 3]], [[3, 2]]]
    for data in (encoding, dataset):
        assert tokens(as_loader(data, transform=tokenizer.pad)) == [PADDED]


def test_an_image_column(datasets):
    from PIL import Image

    dataset = datasets.Dataset.from_dict({"image": [Image.new("RGB", (5, 4), (1, 2, 3))] * 2})
    [batch] = recorded(as_loader(dataset, inputs="image"), spec("x", "N", 4, 5, 3))
    assert batch.inputs[0][1, 3, 4].tolist() == [1, 2, 3]


def test_a_split_must_be_picked(datasets):
    dataset = datasets.Dataset.from_dict({"x": X})
    with pytest.raises(DataError, match=r"splits \['train', 'test'\]"):
        as_loader(dataset.train_test_split(test_size=2))
