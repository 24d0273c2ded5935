"""The step of a repair that resets a node's sick GPUs."""

from llmgw.host.gpu_watch import GpuWatch
from llmgw.proto.gpu_faults import NEEDS


def reset_sick_gpus(watch: GpuWatch) -> str:
    """Gives why the node must be rebooted, or nothing. It goes by the faults of this moment, so it can be repeated."""
    watch.poll()
    sick = {gpu.uuid: gpu.fault for gpu in watch.state.gpus if gpu.uuid and gpu.fault}
    to_reset = [uuid for uuid, fault in sick.items() if fault.remedy == "reset"]
    needs_reboot = any(fault.remedy == "reboot" for fault in sick.values())
    refusal = None if needs_reboot else watch.reset(to_reset)
    left = [
        f"GPU {gpu.index} {NEEDS[gpu.fault.remedy]} ({gpu.fault.cause})"
        for gpu in watch.state.gpus
        if gpu.fault and gpu.fault.remedy in ("reset", "reboot")
    ]
    if why := refusal or "; ".join(left):
        # The reboot retires the bad memory, but the count of a GPU's errors is for life.
        watch.expect_ecc_errors(sick)
    return why[:2000]
