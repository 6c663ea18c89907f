"""Words for a set of images, proposed by an image-text model. They are guesses, and are labelled as a model's."""

from collections.abc import Sequence
from functools import partial
from importlib.resources import files

import torch
import torch.nn.functional as F
from torch import Tensor

from unshortcut.datasets.images import Images
from unshortcut.discovery.findings import Finding
from unshortcut.discovery.scene import Scene
from unshortcut.errors import InputError, first_line, require_extra
from unshortcut.progress import track

DESCRIBER = "google/siglip-base-patch16-224"
COMPARED_IMAGES = 16
MAX_PHRASES = 3
MIN_STANDARD_ERRORS = 3.0


class Describer:
    def __init__(self, device: torch.device, flag: str) -> None:
        require_extra("transformers", "transformers", flag)
        from transformers import AutoModel, PreTrainedTokenizerFast, logging

        # Its config makes transformers warn of token ids that it never uses.
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            self._model = AutoModel.from_pretrained(DESCRIBER).to(device).eval()
            # The model's own tokenizer class would need sentencepiece, to give the same tokens.
            self._tokenizer = PreTrainedTokenizerFast.from_pretrained(DESCRIBER)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{flag} needs the model {DESCRIBER}, and the hub did not serve it ({first_line(error)}). "
                "Connect to the hub once, or leave the flag out."
            ) from error
        finally:
            logging.set_verbosity(verbosity)

    @torch.no_grad()
    def texts(self, phrases: Sequence[str]) -> Tensor:
        """Embeddings whose products with those of `images` are logits."""
        length = self._model.config.text_config.max_position_embeddings
        tokens = self._tokenizer(list(phrases), padding="max_length", max_length=length, truncation=True)
        ids = torch.tensor(tokens["input_ids"]).to(self._model.device)
        return (self._model.logit_scale.exp() * F.normalize(self._model.text_model(ids).pooler_output)).cpu()

    @torch.no_grad()
    def images(self, scene: Scene, images: Images) -> Tensor:
        side = self._model.config.vision_config.image_size
        pictures = scene.enlarged(images, side)
        inputs = 2 * F.interpolate(pictures.expand(-1, 3, -1, -1), (side, side), mode="bicubic").clamp(0, 1) - 1
        return F.normalize(self._model.vision_model(inputs.to(self._model.device)).pooler_output).cpu()


def describe(scene: Scene, findings: Sequence[Finding], describer: Describer) -> None:
    """Add to each slice, style and kind of surroundings the phrases that suit it better than the rest of its class."""
    wanting = [each for each in findings if each.kind in ("slice", "surround", "style")]
    if not wanting or scene.scale is None:
        return
    phrases = (files(__package__) / "phrases.txt").read_text(encoding="utf-8").splitlines()
    texts = describer.texts([f"a photo {phrase}" for phrase in phrases])
    for finding in track(wanting, "Finding words"):
        members = scene.unseen_first(partial(Images.of_classes, classes=[finding.output]), 32 * COMPARED_IMAGES)
        sides = finding.examples[:COMPARED_IMAGES], members[~finding.detect(members)][:COMPARED_IMAGES]
        if min(map(len, sides)) < 4:
            continue
        ours, theirs = (describer.images(scene, side) @ texts.T for side in sides)
        # A picture that suits every phrase says nothing about any one.
        ours, theirs = (fits - fits.mean(1, keepdim=True) for fits in (ours, theirs))
        lead = ours.mean(0) - theirs.mean(0)
        is_clear = lead > MIN_STANDARD_ERRORS * (ours.var(0) / len(ours) + theirs.var(0) / len(theirs)).sqrt()
        best = [phrases[index] for index in lead.argsort(descending=True) if is_clear[index]][:MAX_PHRASES]
        finding.evidence["words"] = {"phrases": best, "model_labelled_by": DESCRIBER}
        if best:
            finding.description = f"{finding.description[:-1]} (model-labelled: photos {'; '.join(best)})."
