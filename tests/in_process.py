"""Drives a stage by hand, with no broker and no threads."""

from stagemesh import plugins, targets
from stagemesh.bus import wire
from stagemesh.messages import INPUT, End, Params, Request, Step
from stagemesh.stage import Context, Job


def load_stage(checkpoint, name, **options):
    spec = targets.resolve(str(checkpoint)).stages[name]
    spec.options = options
    return plugins.load("stages", spec.kind)(Context(name, spec, lambda: None, lambda: 1))


class Run:
    def __init__(self, stage, inputs, seed=0, history=(), state=None, **params):
        self.stage, self.inputs, self.chunks, self.end = stage, [*inputs, None], list(history), None
        request = Request("r", "", "chat", {"s": Step([INPUT], Params(**params))}, seed, 0)
        self.job, self.admitted = Job(request, "s", list(history), self._take), False
        self.job.state = state

    def _take(self, job, output):
        if isinstance(output, End):
            self.end = output
        else:
            self.chunks.append(output[1])

    def feed(self):
        if not self.admitted:
            self.admitted = True
            self.stage.admit(self.job)
        if self.inputs:
            self.stage.feed(self.job, INPUT, self.inputs.pop(0))


def complete(runs, rng=None):
    """With `rng`, the runs start and get their input at random moments between steps."""
    active = list(runs)
    while active:
        for run in list(active):
            while run.inputs and not run.end and (not rng or rng.random() < 0.5):
                run.feed()
            if run.end:
                assert run.end == End("done"), run.end
                run.stage.drop(run.job)
                active.remove(run)
        runs[0].stage.step()
    return [run.chunks for run in runs]


def with_saves(run):
    """Completes a run. Returns each state that it kept, as it would come back from the broker, and the history then."""
    saves, last = [], None
    while run.inputs:
        run.feed()
    while not run.end:
        run.stage.step()
        if run.job.state is not last:
            last = run.job.state
            saves.append((last, list(run.chunks)))
    run.stage.drop(run.job)
    return [(wire.unpack(memoryview(b"".join(wire.pack(state))), type(state)), history) for state, history in saves]
