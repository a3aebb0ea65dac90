"""Running a pipeline without Prefect, for benchmarks and tests."""

from concurrent.futures import ThreadPoolExecutor

from dqn_core.stages.driver import Driver


class PlainOrchestrator:
    """Makes one attempt at each call, and keeps no record."""

    def announce(self, job):
        pass

    def call(self, job, index, work):
        return work()

    def submit(self, job, index, work):
        thread = ThreadPoolExecutor(1, "dqnflow-stage")
        future = thread.submit(work)
        thread.shutdown(wait=False)
        return future

    def report_unstarted(self, job):
        pass

    def cancel(self):
        pass


def drive(session, tasks):
    """Run the pipeline to its end, and return why training went no further."""
    return Driver(session, tasks, PlainOrchestrator()).run()
