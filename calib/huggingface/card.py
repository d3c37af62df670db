"""All that is known of a model besides its graphs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calib.errors import DataError, ModelError, OptionError, how_to_install
from calib.graph.storage import root_cause
from calib.huggingface import names
from calib.logs import silenced

_NO_LIMIT = 10**6  # A tokenizer without a limit states one far beyond this.


@dataclass(frozen=True, eq=False)
class Card:
    """Its configurations and its processor, which is a tokenizer if the model takes text."""

    name: str
    architecture: Any  # The class in transformers.
    config: Any = field(repr=False)
    generation_config: Any = field(default=None, repr=False)
    processor: Any = field(default=None, repr=False)
    max_tokens: int | None = None  # Where sentence-transformers would cut a text.
    prompt: str = ""  # What it puts before each text.
    takes_one_token: bool = False  # As some of Optimum's decoders do, even for a prompt.
    graph: str = names.MODEL  # Where it describes just one half of an encoder-decoder.

    @property
    def takes_audio(self) -> bool:
        return main_input(self.architecture) in ("input_features", "input_values")

    @property
    def generates(self) -> bool:
        return self.generation_config is not None and self.architecture.can_generate()

    @property
    def gives_text(self) -> bool:
        return self.generates or self.architecture.__name__.endswith("ForCTC")

    @property
    def fills_gaps(self) -> bool:
        return self.architecture.__name__.endswith("ForMaskedLM")

    @property
    def task(self) -> str | None:
        """What the model's class shows it to be for, by the names that `compare` takes."""
        kind, problem = self.architecture.__name__, getattr(self.config, "problem_type", None)
        if self.graph != names.MODEL:
            return "language" if self.graph == names.DECODER else None
        if self.gives_text or self.fills_gaps:
            return "transcription" if self.takes_audio else "language"
        if kind.endswith(("ForSequenceClassification", "ForAudioClassification")):
            if problem == "multi_label_classification":
                return None
            is_amount = problem == "regression" or self.config.num_labels == 1
            return "regression" if is_amount else "classification"
        return "embedding" if self.max_tokens or kind.endswith("Model") else None

    @property
    def tokenizer(self) -> Any:
        return self._part("tokenizer", "decode")

    @property
    def feature_extractor(self) -> Any:
        return self._part("feature_extractor", "sampling_rate")

    @property
    def decoder_context(self) -> int | None:
        """The most tokens that the decoder has positions for."""
        config = self.config.get_text_config(decoder=True)
        keys = ("max_target_positions", "max_position_embeddings", "max_seq_len")
        return next(filter(None, (getattr(config, key, None) for key in keys)), None)

    @property
    def encoder_context(self) -> int | None:
        """Likewise for an encoder. One like RoBERTa keeps the first positions for padding."""
        limits = [self.max_tokens]
        if (positions := getattr(self.config, "max_position_embeddings", 0) or 0) > 0:
            limits += [positions, getattr(self.processor, "model_max_length", None)]
        return min((each for each in limits if each and each < _NO_LIMIT), default=None)

    def check_length(self, what: str, tokens: int, context: int | None) -> None:
        if context is not None and tokens > context:
            raise DataError(
                f"{what} has {tokens} tokens, and the context of {self.name} is {context}. "
                "calib cuts nothing: make it shorter, or split it"
            )

    def _part(self, kind: str, member: str) -> Any:
        if not hasattr(part := getattr(self.processor, kind, self.processor), member):
            raise OptionError(
                f"no {kind.replace('_', ' ')} was found for {self.name}; give one as `processor`"
            )
        return part


def require_transformers(name: object) -> Any:
    try:
        import torch  # noqa: F401
        import transformers
        import transformers.exporters
    except ImportError as error:
        raise ModelError(
            f"{name} is no ONNX file, and as a Hugging Face model it needs {error.name}; "
            f"{how_to_install('huggingface')}"
        ) from error
    return transformers


def main_input(architecture: type) -> str:
    return str(getattr(architecture, "main_input_name", "input_ids"))


def read_card(place: str | Path, processor: Any = None) -> Card:
    """From a folder, or by a name on the hub. No code from there is ever run."""
    transformers = require_transformers(place)
    try:
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
    except Exception as error:  # The hub's client and transformers raise many kinds.
        what = "cannot read the model in" if Path(place).exists() else "no file or hub model"
        raise ModelError(f"{what} {str(place)!r}: {root_cause(error)}") from error
    try:
        generation_config = transformers.GenerationConfig.from_pretrained(place)
    except OSError:
        generation_config = transformers.GenerationConfig.from_model_config(config)
    name = Path(place).resolve().name if Path(place).exists() else str(place)
    processor = find_processor(place) if processor is None else processor
    return Card(name, _architecture(config), config, generation_config, processor)


def find_processor(place: str | Path) -> Any:
    """`None` if there is none. For a folder without one, transformers makes an empty tokenizer."""
    transformers = require_transformers(place)
    if not place:
        return None
    for kind in (transformers.AutoProcessor, transformers.AutoFeatureExtractor):
        try:
            with silenced("transformers"):
                found = kind.from_pretrained(place, trust_remote_code=False)
        except Exception:  # As above. Whoever needs one says that it is missing.
            continue
        is_tokenizer = isinstance(found, transformers.PreTrainedTokenizerBase)
        if not is_tokenizer or len(found) > len(found.all_special_ids) + 1:
            return found
    return None


def _architecture(config: Any) -> type:
    import transformers

    for name in config.architectures or ():
        if isinstance(found := getattr(transformers, name, None), type):
            return found
    mappings = [transformers.MODEL_MAPPING]
    if config.is_encoder_decoder:
        mappings.insert(0, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    for mapping in mappings:
        if isinstance(found := mapping.get(type(config), None), type):
            return found
    raise ModelError(f"transformers has no class for a model of type {config.model_type!r}")
