"""What `device: auto` means for a sweep's runs on this machine."""

from functools import cached_property

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.sweeps.run_status import RunStatuses
from dqn_core.sweeps.sweep import Sweep
from dqnflow.sweeps.members import Member


class SharedDevice:
    """Chooses one device for all the runs.

    Left to itself, each would take the CPU whenever it found the GPU taken, and a comparison would mix devices and
    precisions.
    """

    def __init__(self, sweep: Sweep, members: list[Member]) -> None:
        self._sweep, self._members = sweep, members

    def override_for(self, member: Member) -> Json:
        from dqn_core.training.devices import expected_device

        if member.spec.device != "auto":
            return {}
        try:
            return {"device": expected_device(self._device)}
        except InputError as error:
            raise InputError(
                f"The sweep's earlier runs trained on {self._device}. {error} To mix devices, repeat the command "
                f"with `--name {self._sweep.name} --set device=cpu`."
            ) from None

    @cached_property
    def _device(self) -> str:
        """The device of the first run that has trained, or else the GPU if the plan of any run takes it."""
        statuses = RunStatuses(self._sweep.workspace)
        for name, entry in self._sweep.record()["runs"].items():
            if "device" in entry["values"] or not (status := statuses.of(name, entry["mirror"])) or not status.step:
                continue
            if (device := status.record["spec"]["device"]) != "auto":
                return str(device)
            if not status.remote and (checkpoint := self._sweep.workspace.run(name).checkpoints.latest()):
                return str(checkpoint.manifest["machine"]["device"])
        planned = (member.plan.machine.device for member in self._members if member.spec.device == "auto")
        return next((device for device in planned if device != "cpu"), "cpu")
