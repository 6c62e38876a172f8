"""Steps whose sequences begin with the same blocks."""

import dataclasses
import itertools
import math
import random

import torch

from .steps import paged


@dataclasses.dataclass(frozen=True)
class Branch:
    """A request. Those whose `prefixes` begin alike, as (name, tokens), have those blocks once."""

    prefixes: tuple = ()
    own: int = 40
    queries: int = 1

    @property
    def keys(self):
        return sum(tokens for _, tokens in self.prefixes) + self.own


def lengths(branches):
    return [(branch.queries, branch.keys) for branch in branches]


def shared_columns(branches, block_size):
    """For each path from a root: its requests, and the whole blocks of its last prefix."""
    nodes = {}
    for number, branch in enumerate(branches):
        ends = [0, *itertools.accumulate(tokens for _, tokens in branch.prefixes)]
        for depth, (begin, end) in enumerate(itertools.pairwise(ends), 1):
            columns = slice(begin // block_size, end // block_size)
            nodes.setdefault(branch.prefixes[:depth], ([], columns))[0].append(number)
    return nodes


def planted(sequences, branches, *extras, **arguments):
    """A paged call on `sequences`, which have the branches' lengths. Unused blocks hold NaN."""
    problem = paged(sequences, *extras, **arguments)
    table = problem.options["block_table"]
    for members, columns in shared_columns(branches, problem.k.shape[1]).values():
        table[members, columns] = table[members[0], columns].clone()
    unused = torch.ones(len(problem.k), dtype=torch.bool, device=table.device)
    unused[table.long()] = False
    for cache in (problem.k, problem.v):
        cache.copy_(cache.float().masked_fill(unused[:, None, None, None], math.nan))
    return problem


def spare_block(problem):
    """One that holds NaN: the table's last column is never used."""
    return int(problem.options["block_table"][0, -1])


def random_forest(seed, most_tokens=700):
    """Trees of up to four levels in no order, beside loners, idle places and a prompt."""
    dice, names = random.Random(seed), itertools.count()

    def grow(path):
        if len(path) == 4 or (path and dice.random() < 0.5):
            queries = dice.choice([0, 1, 1, 1, 1, 2, 4, 30])
            return [Branch(path, queries + dice.choice([0, 1, 15, 90, 300]), queries)]
        path += ((next(names), dice.choice([5, 130, dice.randint(130, most_tokens)])),)
        return [leaf for _ in range(dice.randint(1, 6 - len(path))) for leaf in grow(path)]

    branches = [leaf for _ in range(dice.randint(1, 3)) for leaf in grow(())][:24]
    branches += [Branch(own=dice.randint(1, 900)) for _ in range(dice.randint(0, 3))]
    dice.shuffle(branches)
    return branches
