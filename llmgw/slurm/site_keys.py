"""Which of slurm.conf's keys a site may set. Any key that is not listed as open is refused."""

import re

from llmgw.util.errors import did_you_mean

_OPEN = """
    AccountingStorageEnforce AccountingStorageTRES AccountingStoreFlags DefCPUPerGPU DefMemPerCPU DefMemPerGPU
    DefMemPerNode DependencyParameters DisableRootJobs EnforcePartLimits FairShareDampeningFactor InactiveLimit
    JobAcctGatherFrequency KillOnBadExit Licenses MailDomain MailProg MaxArraySize MaxJobCount MaxMemPerCPU
    MaxMemPerNode MaxStepCount MaxTasksPerNode MinJobAge OverTimeLimit PreemptExemptTime PreemptMode PreemptType
    PriorityCalcPeriod PriorityDecayHalfLife PriorityFavorSmall PriorityFlags PriorityMaxAge PriorityType
    PriorityUsageResetPeriod PriorityWeightAge PriorityWeightAssoc PriorityWeightFairshare PriorityWeightJobSize
    PriorityWeightPartition PriorityWeightQOS PriorityWeightTRES PrivateData PropagateResourceLimits
    PropagateResourceLimitsExcept RequeueExit RequeueExitHold SchedulerParameters SlurmctldDebug SlurmdDebug
    UnkillableStepTimeout WaitTime
"""
_OPEN_IN_PARTITIONS = """
    AllowAccounts AllowGroups AllowQos Alternate CpuBind DefCPUPerGPU DefMemPerCPU DefMemPerGPU DefMemPerNode
    Default DefaultTime DenyAccounts DenyQos DisableRootJobs ExclusiveUser GraceTime Hidden LLN MaxCPUsPerNode
    MaxMemPerCPU MaxMemPerNode MaxNodes MaxTime MinNodes Nodes OverSubscribe OverTimeLimit PreemptMode
    PriorityJobFactor PriorityTier QOS ReqResv RootOnly State TRESBillingWeights
"""
GENERAL = {key.lower(): key for key in _OPEN.split()}
IN_PARTITIONS = {key.lower(): key for key in _OPEN_IN_PARTITIONS.split()}
WORDS = {
    "AccountingStoreFlags": "job_comment job_env job_extra job_script no_stdio",
    "PriorityFlags": """ACCRUE_ALWAYS CALCULATE_RUNNING DEPTH_OBLIVIOUS INCR_ONLY MAX_TRES MAX_TRES_GRES NO_FAIR_TREE
        NO_NORMAL_ALL NO_NORMAL_ASSOC NO_NORMAL_PART NO_NORMAL_QOS NO_NORMAL_TRES SMALL_RELATIVE_TO_TIME""",
    "PrivateData": "accounts events jobs nodes partitions reservations usage users",
}
"""What these lists may hold. Slurm passes over any other word in silence."""

_KEPT = {
    "include": "llmgw cannot check another file, nor copy it to every machine; put its lines in this one",
    ".*(prolog|epilog).*|prep.*": "llmgw's prolog and epilog keep jobs off the nodes that serve models",
    "nodeset": "llmgw writes the nodes' lines; name the nodes in each partition's Nodes",
    "nodename|downnodes|frontendname|grestypes|returntoservice|healthcheck.*|rebootprogram": (
        "llmgw writes the nodes' lines from their hardware, and decides which take jobs; "
        "`llmgw ctl slurm nodes` changes the list"
    ),
    "auth.*|cred.*|crypto.*|slurmd?user|jobcredential.*": "llmgw keeps munge, its key and Slurm's users",
    "statesavelocation|slurmdspooldir|clustername|.*pidfile|firstjobid|reconfigflags": (
        "Slurm would no longer find its state, and so its jobs"
    ),
    "slurmctld(host|addr|port|parameters)|control.*|backup.*|slurmdport|srunportrange|treewidth|communication.*": (
        "llmgw sets how Slurm's machines reach each other"
    ),
    "accountingstorage.*": "llmgw runs the accounting database",
    "killwait": "it is a job's notice, which `llmgw ctl slurm auto on --notice` sets",
    "jobrequeue|jobfileappend|maxbatchrequeue": "jobs must be requeued, with their output, when a node is taken back",
    "suspend.*|resume.*|powerdownonidle": "power saving would switch off nodes that serve models",
    "select.*|schedulertype|proctracktype|taskplugin.*|jobacctgathertype|plugstackconfig|plugindir": (
        "llmgw chooses the plugins that share out GPUs and confine jobs"
    ),
}


def why_refused(key: str, *, in_partition: bool) -> str:
    for pattern, why in _KEPT.items():
        if re.fullmatch(pattern, key.lower()):
            return why
    if not in_partition and key.lower() in IN_PARTITIONS:
        return "it belongs on a line that starts with PartitionName=NAME"
    if in_partition and key.lower() in (*GENERAL, "partitionname"):
        return "it belongs on a line of its own"
    near = did_you_mean(key, (IN_PARTITIONS if in_partition else GENERAL).values())
    return f"it is not one that llmgw lets a site set{near}"
