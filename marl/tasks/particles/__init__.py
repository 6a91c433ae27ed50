"""The particle environments of Lowe et al. (2017), arXiv:1706.02275, batched. They follow mpe2 1.2 step for step."""
