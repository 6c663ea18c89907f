"""Methods that serve both forgetting and debiasing."""
