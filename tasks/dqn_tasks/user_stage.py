"""Call a user's `module:function`."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from dqn_core.own_code.references import resolve
from dqn_core.stages.calls import Call, Result
from dqn_core.stages.context import StageContext
from dqn_tasks.stage_scope import within_stage

logger = logging.getLogger(__name__)

_MAX_OUTPUT_BYTES = 1 << 20  # every checkpoint holds them


class _Metrics(dict[str, float]):
    """The latest metrics, which note whether a figure of the main evaluation was looked up."""

    was_evaluation_read = False

    def __getitem__(self, name: str) -> float:
        self.was_evaluation_read |= str(name).startswith("eval/")
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _needs_a_test(call: Call) -> bool:
    """Whether a stage that this one needs may have tested a policy."""
    stages = (call.trained.pipeline[name] for name in call.inputs)
    return any(stage.takes_a_policy or stage.is_users for stage in stages)


def user_stage(call: Call) -> Result:
    """Call the stage's function. Its metrics count only if it succeeds, so a retry doubles none."""
    context = StageContext(
        run_name=call.run.name,
        stage=call.name,
        step=call.step,
        spec=call.spec,
        artifacts=call.run.artifacts_path,
        metrics=(metrics := _Metrics(call.metrics)),
        policy=call.policy,
        inputs=call.inputs,
    )
    context.artifacts.mkdir(exist_ok=True)
    with within_stage():
        returned = resolve(call.stage.task, f"pipeline.{call.name}.task")(context, **call.arguments)
    if metrics.was_evaluation_read and not (call.taken or _needs_a_test(call)):
        call.policy_file("last")  # its outputs speak of the policy that the main evaluation scored
    if not isinstance(returned, Mapping | None):
        logger.warning(
            "Stage '%s' has no outputs: it returned a %s, not a mapping.", call.name, type(returned).__name__
        )
        returned = None
    return Result(_as_outputs(returned or {}, call.name), context.logged)


def _as_outputs(returned: Mapping[Any, Any], stage: str) -> dict[str, Any]:
    """What a user's function returned, as JSON. Arrays and tensors become lists or numbers, and NaN and infinity
    null. A value that cannot be kept costs none of the others."""
    outputs: dict[str, Any] = {}
    room = _MAX_OUTPUT_BYTES
    for key, value in returned.items():
        try:
            text = to_json({key: value}, inf_nan_mode="null", fallback=_plain)
            if len(text) > room:
                raise ValueError("outputs may take 1 MB as JSON. Write a file to context.artifacts instead")
        except ValueError as error:
            logger.warning("Stage '%s' has no outputs under '%s': %s.", stage, key, error)
        else:
            outputs |= json.loads(text)
            room -= len(text)
    return outputs


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()
