"""The names of graphs, and of the tensors that carry a KV cache. They are Optimum's."""

MODEL, ENCODER, DECODER = "model", "encoder_model", "decoder_model"
PAST, PRESENT = "past_key_values.", "present."
CROSS = ".encoder."  # In the name of cross-attention's keys and values, which never grow.

BATCH, LENGTH, PAST_LENGTH = "batch_size", "sequence_length", "past_sequence_length"
TOTAL_LENGTH = f"{PAST_LENGTH} + {LENGTH}"
ENCODER_LENGTH = "encoder_sequence_length"


def past_of(present: str) -> str:
    """The input that takes this output at the next step."""
    return PAST + present.removeprefix(PRESENT)


def decoder_axes(name: str) -> dict[int, str]:
    """The names of the free axes of one of a decoder's inputs."""
    if name.startswith(PAST):
        return {0: BATCH, 2: ENCODER_LENGTH if CROSS in name else PAST_LENGTH}
    if name == "cache_position":
        return {0: LENGTH}
    lengths = {
        "attention_mask": TOTAL_LENGTH,
        "encoder_hidden_states": ENCODER_LENGTH,
        "encoder_attention_mask": "encoder_input_length",  # Sound is subsampled after it.
    }
    return {0: BATCH, 1: lengths.get(name, LENGTH)}
