"""Where this machine has the programs that Slurm's files name."""

from llmgw.agent.slurm import containers, gate
from llmgw.slurm import conf

HOOKS = conf.Hooks(str(gate.PROLOG), str(gate.EPILOG), str(containers.PLUGIN))
