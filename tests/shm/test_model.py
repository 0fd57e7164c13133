"""Random sequences of operations on tensors, against plain NumPy arrays."""

import gc
import multiprocessing

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import shm

VIEWS = [
    lambda a: a[::2] if a.ndim else a[...],
    lambda a: a[::-1] if a.ndim else a[...],
    lambda a: a[-1, ...] if a.ndim else a[...],
    lambda a: a.T,
    lambda a: a[None] if a.ndim < 4 else a[...],
]
EXPORTS = [shm.Tensor.numpy, np.asarray, np.from_dlpack, lambda t: np.asarray(t.numpy().data)]
pick = st.integers(0, 1000)
some_tensor = precondition(lambda self: self.tensors)


def read_then_add_one(connection):
    while (tensor := connection.recv()) is not None:
        seen = np.array(tensor)
        tensor += 1
        connection.send(seen)


class Aliases(RuleBasedStateMachine):
    other_process = None

    def __init__(self):
        super().__init__()
        self.tensors = []  # (tensor, model, the model of its whole storage)
        self.exports = []

    def some(self, n):
        return self.tensors[n % len(self.tensors)]

    @rule(rows=st.sampled_from([1, 3, 200, 5000]))
    def create(self, rows):
        whole = np.arange(rows * 2)
        self.tensors.append((shm.tensor(whole.reshape(rows, 2)), whole.reshape(rows, 2), whole))

    @some_tensor
    @rule(n=pick, view=st.sampled_from(VIEWS))
    def view(self, n, view):
        tensor, model, whole = self.some(n)
        self.tensors.append((view(tensor), view(model), whole))

    @some_tensor
    @rule(n=pick, export=st.sampled_from(EXPORTS))
    def export(self, n, export):
        tensor, model, _ = self.some(n)
        self.exports.append((export(tensor), model))

    @some_tensor
    @rule(n=pick, value=pick)
    def write(self, n, value):
        writable = [pair for pair in self.exports if pair[0].flags.writeable]
        targets = [entry[:2] for entry in self.tensors] + writable
        for target in targets[n % len(targets)]:
            target[...] = value

    @some_tensor
    @rule(n=pick)
    def share(self, n):
        assert self.some(n)[0].share_memory_().is_shared()

    @some_tensor
    @rule(n=pick)
    def write_in_another_process(self, n):
        tensor, model, _ = self.some(n)
        self.other_process.send(tensor)
        np.testing.assert_array_equal(self.other_process.recv(), model)
        model += 1

    @some_tensor
    @rule(n=pick, m=pick)
    def set_(self, n, m):
        other, _, whole = self.some(m)
        self.tensors[n % len(self.tensors)] = self.some(n)[0].set_(other.storage()), whole, whole

    @rule(n=pick, of_exports=st.booleans())
    def delete(self, n, of_exports):
        if entries := self.exports if of_exports else self.tensors:
            del entries[n % len(entries)]

    @rule()
    def collect_and_churn(self):
        gc.collect(0)
        for size in (2, 6, 400, 10_000):
            np.full(size, -1), shm.ones(size).numpy(), shm.ones(size).share_memory_()

    @invariant()
    def all_agree(self):
        for actual, model, *_ in self.tensors + self.exports:
            assert np.array_equal(np.array(actual), model)


def test_tensors_never_disagree_with_numpy():
    context = multiprocessing.get_context("forkserver")
    Aliases.other_process, theirs = context.Pipe()
    process = context.Process(target=read_then_add_one, args=(theirs,))
    process.start()
    with Aliases.other_process, theirs:
        try:
            run_state_machine_as_test(Aliases, settings=settings(max_examples=60))
        finally:
            Aliases.other_process.send(None)
            process.join()
