from dataclasses import replace

import torch

from unshortcut.algorithms.registry import method
from unshortcut.datasets.groups import conflicts
from unshortcut.datasets.images import Images
from unshortcut.engine.fine_tuning import Examples, FineTuningOptions, balanced, fine_tuned
from unshortcut.engine.goals.goal import Outcome
from unshortcut.engine.job import Job

# The teacher's head is strongly penalised, and so less sure than it is right.
TEMPERATURE = 0.5
MOST_UNLABELLED_SHARE = 0.75


@method("distil", "debias", needs=("attributes", "head", "every-class", "unlabelled"))
def distil(job: Job, options: FineTuningOptions) -> Outcome:
    """Fine-tune from the base on balanced groups, and on a teacher's answers for unlabelled images."""
    teacher = job.teacher
    assert teacher
    unlabelled = teacher.unlabelled
    # A handful of unlabelled images must not outweigh the labelled ones that conflict with the bias.
    rare = int(conflicts(job.train, job.train, job.attributes).sum())
    share = min(len(unlabelled) / (len(unlabelled) + rare), MOST_UNLABELLED_SHARE)

    def examples(train: Images) -> Examples:
        labelled = balanced(job, train, job.attributes)
        logits = job.mask_forgotten(teacher.logits(job.train, train, job.attributes, job.model.class_count))
        return Examples(
            replace(unlabelled, rows=torch.cat([train.rows, unlabelled.rows])),
            torch.cat([(1 - share) * labelled.odds, torch.full((len(unlabelled),), share / len(unlabelled))]),
            torch.cat([labelled.targets, (logits / TEMPERATURE).softmax(1)]),
        )

    return fine_tuned(job, options, examples, max(len(job.train), len(unlabelled)), folds=teacher.is_generic)
