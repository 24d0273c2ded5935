"""Slurm's settings, and lending nodes to it."""

from dataclasses import replace

from pydantic import Field

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import DEADLINE, GRACE, NODES, REASON, Input
from llmgw.proto.slurm import (
    ConfigRequest,
    ContainersRequest,
    EnableRequest,
    Lending,
    LendRequest,
    MembersRequest,
    ReclaimRequest,
    ScheduleRequest,
    ScheduleView,
    SharedRequest,
    Started,
    UsersRequest,
)
from llmgw.proto.slurm_site import SiteView
from llmgw.proto.views import Body

_FORCE = Input("force", "Even if a model falls below its keep_serving, or loses its last replica")
_NODES_OPTION = replace(NODES, argument=False, metavar="A,B")
_NAMES = Input(
    "names", hint="With --existing: what Slurm calls a node.", metavar="NODE=NAME", option="--name"
)
_SCHEDULE = Input("name", "Name", example="nights", argument=True, metavar="NAME")


class SetSchedule(ScheduleRequest):
    """A schedule, and which one it takes the place of."""

    replaces: str | None = Field(None, max_length=100)
    """The schedule that this edits or renames, or empty for a new one. No other is then overwritten."""


class DeleteSchedule(Body):
    """The schedule to delete."""

    name: str


ENABLE = Action(
    "enable",
    "POST /slurm/enable",
    "admin",
    EnableRequest,
    Started,
    "Set Slurm up, or join a Slurm that is there.",
    about="Nodes stay llmgw's until they are lent.",
    inputs=[
        Input("controller", hint="The node that runs slurmctld.", metavar="NODE"),
        replace(_NODES_OPTION, hint="The nodes that may be lent."),
        Input("all_nodes", "Every node that serves, later ones too"),
        Input("existing", "Use the site's Slurm, and write no file"),
        _NAMES,
        Input("cluster", hint="Default: llmgw.", metavar="NAME"),
        Input("partition", hint="Default: batch.", metavar="NAME"),
    ],
    command="slurm enable",
    follows=True,
)
DISABLE = Action(
    "disable",
    "POST /slurm/disable",
    "admin",
    Body,
    Started,
    "Take every node back, waiting for its jobs, and then stop Slurm.",
    about="Schedules are deleted.",
    command="slurm disable",
    follows=True,
)
CHANGE_NODES = Action(
    "change_nodes",
    "POST /slurm/nodes",
    "admin",
    MembersRequest,
    Started,
    "Add nodes to Slurm, or take them out.",
    inputs=[replace(NODES, name="add"), replace(NODES, name="remove"), _NAMES],
)
SET_SHARED_PATH = Action(
    "set_shared_path",
    "POST /slurm/shared",
    "admin",
    SharedRequest,
    Started,
    "Set the path that all machines share.",
)
SET_USERS = Action(
    "set_users",
    "POST /slurm/users",
    "admin",
    UsersRequest,
    Started,
    "Make each account a Linux user on every machine, or leave users to the site.",
    inputs=[
        Input("users", argument=True, metavar="llmgw|site"),
        Input("controller_logins", "Let accounts log in to a controller that serves models"),
    ],
    command="slurm users",
    follows=True,
)
SET_CONTAINERS = Action(
    "set_containers",
    "POST /slurm/containers",
    "admin",
    ContainersRequest,
    Started,
    "Turn container jobs on or off.",
    inputs=[Input("digests", metavar="FILE=DIGEST", option="--sha256")],
)
SET_CONFIG = Action(
    "set_config",
    "POST /slurm/config",
    "admin",
    ConfigRequest,
    SiteView,
    "Replace the site's own settings for Slurm.",
    about="They come into force once Slurm has checked them. The operation `slurm` fails if it refuses them.",
)
REMOVE_CONFIG = Action(
    "remove_config",
    "DELETE /slurm/config",
    "admin",
    Body,
    SiteView,
    "Take the site's own settings for Slurm away.",
    about="They stay while one of their partitions has jobs.",
    command="slurm config remove",
    follows=True,
)
LEND = Action(
    "lend",
    "POST /slurm/lend",
    "operator",
    LendRequest,
    Lending,
    "Lend nodes to Slurm.",
    about="The replicas move away first. Slurm gets each node once its last engine has gone.",
    inputs=[NODES, REASON, GRACE, DEADLINE, _FORCE],
    command="slurm lend",
    follows=True,
    dialog=Dialog("/lend", "Lend to Slurm", "Lend", rehearsed=True),
)
RECLAIM = Action(
    "reclaim",
    "POST /slurm/reclaim",
    "operator",
    ReclaimRequest,
    Started,
    "Take nodes back from Slurm.",
    about="Slurm starts no more jobs there. Each node returns once its last job has ended.",
    inputs=[NODES, REASON, replace(DEADLINE, hint="Such as 1h. Then the jobs that are left are requeued.")],
    command="slurm reclaim",
    follows=True,
    dialog=Dialog("/reclaim", "Reclaim from Slurm", "Reclaim", rehearsed=True),
)
SET_SCHEDULE = Action(
    "set_schedule",
    "POST /slurm/schedules",
    "operator",
    SetSchedule,
    ScheduleView,
    "Lend nodes in a weekly window.",
    about="The answer says which models the window would stop.",
    inputs=[
        _SCHEDULE,
        _NODES_OPTION,
        Input("days", "Days", "On which the window opens.", "mon-fri", half=True, metavar="DAYS"),
        Input("zone", "Time zone", example="Europe/Berlin", half=True, metavar="ZONE", option="--tz"),
        Input("opens", "From", example="20:00", half=True, metavar="HH:MM", option="--from"),
        Input(
            "closes",
            "To",
            "When the models are to serve again.",
            "07:00",
            half=True,
            metavar="HH:MM",
            option="--to",
        ),
        Input(
            "lead",
            "Lead",
            "Jobs are gone this long before the end. Default: 10m.",
            half=True,
            metavar="DURATION",
        ),
        GRACE,
        _FORCE,
    ],
    command="slurm schedule set",
    dialog=Dialog("/schedule", "Lend on a schedule", "Set the schedule", rehearsed=True),
)
DELETE_SCHEDULE = Action(
    "delete_schedule",
    "DELETE /slurm/schedules/{name}",
    "operator",
    DeleteSchedule,
    ScheduleView,
    "Delete a schedule.",
    about="Nodes that it has lent still return when their window ends.",
    inputs=[replace(_SCHEDULE, fixed=True)],
    command="slurm schedule delete",
    dialog=Dialog("/delete-schedule", "Delete the schedule {name}", "Delete", harmful=True),
)
