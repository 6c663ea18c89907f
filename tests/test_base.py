"""Finding the weights that a model was fine-tuned from, and refusing any others."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from tiny import ARCHITECTURES, transformer
from torch import nn

from unshortcut import InputError
from unshortcut.caveats import Notes
from unshortcut.models.base import find_base
from unshortcut.models.stored import Format, StoredModel


def descendant(base):
    """Every weight has moved a little, and the head is new."""
    model = copy.deepcopy(base)
    for parameter in model.parameters():
        parameter.data += 0.1 * (parameter.data.std() + 0.01) * torch.randn_like(parameter)
    [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1].reset_parameters()
    return StoredModel(model, Format(), list("abcd"), None)


def differing(ours, theirs):
    return {key for key, value in ours.state_dict().items() if not torch.equal(value, theirs.state_dict()[key])}


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_an_ancestor_is_taken_and_a_stranger_or_the_model_itself_refused(architecture):
    torch.manual_seed(0)
    base = architecture()
    stored = descendant(base)
    found = find_base(stored, base, Notes())
    assert [key.split(".")[1] for key in sorted(differing(found, base))] == ["bias", "weight"]
    assert differing(found, stored.module) >= dict(found.named_parameters()).keys()
    with pytest.raises(InputError, match="do not descend"):
        find_base(stored, architecture(), Notes())
    with pytest.raises(InputError, match="the model itself"):
        find_base(stored, stored.module, Notes())


def test_a_base_from_another_library_is_matched_by_its_values(tmp_path):
    torch.manual_seed(0)
    base = transformer()
    for parameter in base.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs = {}
    for key, value in base.state_dict().items():
        parts = zip("qkv", value.chunk(3), strict=True) if "qkv" in key else [("", value)]
        theirs |= {"encoder." + key.replace("qkv", name): part.clone() for name, part in parts}
    save_file(theirs, tmp_path / "model.safetensors")
    assert differing(find_base(descendant(base), tmp_path, Notes()), base) == {"head.weight", "head.bias"}


def test_a_sibling_that_learned_the_same_classes_is_refused(tmp_path):
    base = transformer()
    save_file(descendant(base).module.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"label_names": ["a", "b", "c", "d"]}')
    with pytest.raises(InputError, match="own classes"):
        find_base(descendant(base), tmp_path, Notes())


def test_a_recorded_base_that_is_gone_is_a_note(tmp_path):
    stored, notes = descendant(transformer()), Notes()
    stored.record = {"base": str(tmp_path)}
    assert find_base(stored, None, notes) is None and "--base" in notes[0]
