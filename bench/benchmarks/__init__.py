"""What is behind bench/run.py.

`options` and `plan` turn a command line into rows. `supervisor` hands them to a `worker` process,
where `measuring` builds each row's case, checks every contender on it and times those that pass.
`results`, `tables` and `plots` keep and show the outcome. Only the worker imports torch.
"""
