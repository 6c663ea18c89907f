import torch.nn.functional as F

from unshortcut.algorithms.registry import method
from unshortcut.datasets.groups import attribute_ids
from unshortcut.datasets.images import Images
from unshortcut.engine.fine_tuning import Examples, FineTuningOptions, balanced, fine_tuned
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job

# The share of log P(attribute | class) that is added to the logits (Menon et al., 2021).
LOGIT_ADJUSTMENT = 0.3


@method("relearn", "debias", needs=("attributes", "head", "every-class"))
def relearn(job: Job, options: FineTuningOptions) -> Outcome:
    """Fine-tune from the base, with every group drawn equally often."""

    def examples(train: Images) -> Examples:
        # The few conflicting images are drawn again and again, and a model that knows them by heart is still biased.
        # Mixup makes that harder, and the adjustment asks for a wider margin on them.
        even, values = balanced(job, train, job.attributes), attribute_ids(train, job.attributes)
        counts = F.one_hot(values).T.float() @ even.targets + 1
        return even._replace(mixup=True, offsets=LOGIT_ADJUSTMENT * (counts / counts.sum(0)).log()[values])

    return fine_tuned(job, options, examples, len(job.train))
