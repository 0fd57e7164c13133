"""The checker that stops a run at every batch and resumes it."""

import json

from tests.helpers import assert_same


def through_json(state):
    return json.loads(json.dumps(state))


def check_resuming(make, make_again=None, epochs=3, set_epoch=False, every=1, first_cut=0):
    """Each state, loaded into a new loader, must give exactly the rest of the run."""
    run, cuts = [], []
    with make() as loader:
        cuts.append((0, 0, through_json(loader.state_dict())))
        for epoch in range(epochs):
            if set_epoch:
                loader.set_epoch(epoch)
            for batch in loader:
                run.append((epoch, batch))
                cuts.append((epoch, len(run), through_json(loader.state_dict())))
            cuts.append((epoch, len(run), through_json(loader.state_dict())))
    for saved_epoch, done, state in cuts[first_cut::every]:
        rest = []
        with (make_again or make)() as loader:
            loader.load_state_dict(state)
            # Without set_epoch there is no empty pass, so the next batch tells the epoch.
            first = saved_epoch if set_epoch else run[done][0] if done < len(run) else epochs
            for epoch in range(first, epochs):
                if set_epoch:
                    loader.set_epoch(epoch)
                rest += [(epoch, batch) for batch in loader]
        assert_same(rest, run[done:])
    return run
