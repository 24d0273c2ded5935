"""What each machine is to do about Slurm, and which machines have yet to do it."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy import Connection

from llmgw.control.slurm import lines, munge_key, uids
from llmgw.proto.slurm import SlurmSettings
from llmgw.proto.slurm_node import (
    DEFAULT_KILL_WAIT,
    LONGEST_KILL_WAIT,
    DesiredSetup,
    DesiredShare,
    DesiredUsers,
    Layout,
    SlurmReport,
    Trial,
    UnixUser,
)
from llmgw.proto.slurm_node import Member as Line
from llmgw.slurm import versions
from llmgw.store import accounts, nodes, slurm
from llmgw.store.parsed import ParseCache
from llmgw.util.readable import few, format_duration

GONE = ""
"""The digest of having no part in Slurm."""


def machines_of(settings: SlurmSettings, members: list[str]) -> list[str]:
    controller, shared = settings.controller, settings.shared
    if controller is None:
        return []
    if settings.existing:
        return members
    return sorted({*members, controller, *([shared.server] if shared and shared.server else [])})


@dataclass
class ClusterSnapshot:
    """Slurm's settings, members and reports at one moment, from which each machine's desired setup follows.

    A store that cannot be read raises, so it never becomes an empty list of users.
    """

    settings: SlurmSettings
    members: dict[str, slurm.Member]
    nodes: dict[str, nodes.Node]
    reports: dict[str, SlurmReport]
    users: list[UnixUser] | None
    """None where they were not read."""

    @classmethod
    def read(cls, db: Connection, *, with_users: bool = True) -> "ClusterSnapshot":
        """Without the users, who cost most, it tells of the machines but not of their setups."""
        settings = slurm.settings(db)
        users = None
        if with_users:
            users = accounts.unix_users(db) if settings.controller else []
        return cls(
            settings, slurm.members(db), {node.id: node for node in nodes.every(db)}, slurm.reports(db), users
        )

    @cached_property
    def machines(self) -> list[str]:
        return machines_of(self.settings, list(self.members))

    @cached_property
    def _machine_set(self) -> frozenset[str]:
        return frozenset(self.machines)

    @property
    def waiting(self) -> list[str]:
        """Those that have never said what they are, and so are not in Slurm's files yet."""

        def heard(report: SlurmReport | None) -> bool:
            return report is not None and (self.settings.existing or report.hardware is not None)

        return [id for id in self.machines if not heard(self.reports.get(id))]

    def package_kind(self, id: str) -> str | None:
        node, report = self.nodes.get(id), self.reports.get(id)
        return f"{node.machine.platform}/{report.packaging}" if node and report and report.packaging else None

    def is_here(self, id: str) -> bool:
        return id in self.nodes and self.nodes[id].presence == "here"

    def _address(self, id: str | None) -> str | None:
        return self.nodes[id].machine.address if id in self.nodes and id else None

    @cached_property
    def _layout(self) -> Layout | None:
        settings = self.settings
        report, address = self.reports.get(settings.controller or ""), self._address(settings.controller)
        if report is None or report.hardware is None or address is None:
            return None
        if settings.site and lines.has_old_agent(report):
            # It would drop the site's partitions, and Slurm their jobs. With no layout it changes nothing.
            return None
        members = [
            line
            for id, member in self.members.items()
            if (line := lines.in_force(member, self.nodes.get(id), self.reports.get(id)))
            and not lines.ends_confinement(member, line, self.members)
            and (id not in self.incompatible or lines.is_in_files(member))
        ]
        layout = Layout(
            cluster=settings.cluster,
            partition=settings.partition,
            controller_hostname=report.hardware.hostname,
            controller_address=address,
            members=members,
            pyxis=settings.pyxis_loaded,
            controller_version=report.hardware.version,
            site=settings.site.site if settings.site else None,
        )
        if self.old_agents:
            return layout
        # A requeue's SIGTERM is a job's notice.
        kill_wait = min(math.ceil(settings.auto.notice), LONGEST_KILL_WAIT) if settings.auto else None
        usable = [version for id, version in self.versions.items() if id not in self.mismatches]
        return layout.model_copy(
            update={
                "append_output": True,
                "srun_ports": True,
                "kill_wait": kill_wait,
                "signal_children": all(versions.at_least(each, (23, 11)) for each in usable),
            }
        )

    @cached_property
    def versions(self) -> dict[str, str]:
        """Slurm's, on each machine that has said."""
        reports = {id: self.reports[id] for id in self.machines if id in self.reports}
        return {id: report.hardware.version for id, report in reports.items() if report.hardware}

    @cached_property
    def mismatches(self) -> dict[str, str]:
        """The machines whose Slurm cannot talk to the controller's, and why."""
        controllers = self.reports.get(self.settings.controller or "")
        found = {id: lines.mismatch(self.settings, self.reports.get(id), controllers) for id in self.machines}
        return {id: why for id, why in found.items() if why}

    @cached_property
    def incompatible(self) -> dict[str, str]:
        """Those of them that were to run jobs."""
        return {id: why for id, why in self.mismatches.items() if id in self.members}

    @cached_property
    def in_files(self) -> dict[str, Line]:
        members = self._layout.members if self._layout and not self.settings.existing else []
        return {line.name: line for line in members}

    @property
    def unconfined_by(self) -> list[str]:
        return [id for id, line in self.in_files.items() if not line.hardware.cgroups]

    def has_old_agent(self, id: str) -> bool:
        return lines.has_old_agent(self.reports.get(id))

    @cached_property
    def having_id(self) -> dict[int, list[str]]:
        """By uid or gid, the machines on which a user or group of their own has it."""
        found: dict[int, list[str]] = {}
        for id in self.machines:
            for each in uids.taken(self.reports.get(id)):
                found.setdefault(each.number, []).append(id)
        return found

    @cached_property
    def old_agents(self) -> list[str]:
        return [id for id in self.machines if self.has_old_agent(id)]

    def why_not_notice(self, notice: float) -> str:
        """Empty unless old agents keep `KillWait` from being set to it."""
        if self.settings.existing or notice == DEFAULT_KILL_WAIT or not self.old_agents:
            return ""
        return (
            f"jobs get {format_duration(DEFAULT_KILL_WAIT)} of notice instead of {format_duration(notice)}, because "
            f"the agents of {few(self.old_agents)} are too old to set it; run `llmgw node upgrade`"
        )

    def _trial(self, id: str) -> Trial | None:
        proposal = self.settings.site_proposal
        if proposal is None or id not in proposal.checkers or self._layout is None:
            return None
        site = proposal.file.site if proposal.file else None
        return Trial(id=proposal.id, layout=self._layout.model_copy(update={"site": site}))

    def _shared(self, id: str) -> DesiredShare | None:
        shared = self.settings.shared
        if shared is None:
            return None
        if shared.server == id:
            clients = [
                address for other in self.machines if other != id and (address := self._address(other))
            ]
            return DesiredShare(path=shared.path, role="export", clients=clients)
        if shared.server:
            host = self._address(shared.server)
            source = host and f"{f'[{host}]' if ':' in host else host}:{shared.path}"
            return DesiredShare(path=shared.path, role="mount", source=source)
        return DesiredShare(path=shared.path, role="mount" if shared.nfs else "present", source=shared.nfs)

    @cached_property
    def _all_users(self) -> DesiredUsers:
        assert self.users is not None, "a setup needs the users"
        return DesiredUsers(users=self.users, homes="/home", makes_homes=True)

    @cached_property
    def _users_json(self) -> str:
        """The same object for as long as the users stay the same, which then costs nothing to compare."""
        listed = self._all_users.model_dump_json(include={"users"})[1:-1]
        return _texts.of("users", listed)

    def _users(self, id: str) -> DesiredUsers | None:
        shared = self.settings.shared
        if self.settings.users != "llmgw":
            return None
        if shared is None:
            return self._all_users
        homes = shared.path if shared.path.endswith("/home") else f"{shared.path}/home"
        makes_homes = id == (shared.server or self.settings.controller)
        return self._all_users.model_copy(update={"homes": homes, "makes_homes": makes_homes})

    @cached_property
    def _removed_logins(self) -> list[str]:
        if self.settings.users == "llmgw":
            return []
        return [user.login for user in self._all_users.users if user.locked]

    @property
    def controller_is_closed(self) -> bool:
        """It serves models, so accounts can log in there only while it is lent."""
        id = self.settings.controller
        if id is None or id not in self.nodes or self.settings.controller_logins:
            return False
        # An old agent would drop the field, and not be sent the same setup again after its upgrade.
        return self.nodes[id].machine.serve and not self.has_old_agent(id)

    @cached_property
    def queue_reader(self) -> str | None:
        """The controller if it is one of the machines, and otherwise the first of them that can."""
        for id in sorted(self.machines, key=lambda id: id != self.settings.controller):
            able = self.is_here(id) and id not in self.mismatches
            if able and id in self.reports and self.reports[id].key_number is not None:
                return id
        return None

    def desired_setup(self, id: str) -> DesiredSetup | None:
        """Without the key."""
        settings = self.settings
        if id not in self._machine_set:
            return None
        name = settings.names.get(id, id) if id in self.members else None
        setup = DesiredSetup(
            digest="", existing=settings.existing, name=name, reads_queue=id == self.queue_reader
        )
        if settings.existing and setup.reads_queue:
            own_nodes = [settings.names.get(member, member) for member in self.members]
            setup = setup.model_copy(update={"own_nodes": own_nodes})
        if not settings.existing:
            files = settings.container_files.get(self.package_kind(id) or "") if settings.containers else None
            shared_path = settings.shared.path if settings.shared else None
            setup = setup.model_copy(
                update={
                    "is_controller": id == settings.controller,
                    "controller_address": self._address(settings.controller),
                    "layout": self._layout,
                    "trial": self._trial(id),
                    "key_number": settings.key_number,
                    "key_in": munge_key.seconds_left(settings, len(self.machines)),
                    "shared": self._shared(id),
                    "users": self._users(id),
                    "removed_logins": self._removed_logins,
                    "logins_follow_lend": id == settings.controller and self.controller_is_closed,
                    "containers": files and files.model_copy(update={"shared": shared_path}),
                }
            )
        # Every machine has every user, so they are written out once, and put in only to work a new digest out.
        bare = setup.model_copy(
            update={"users": setup.users and setup.users.model_copy(update={"users": []})}
        )
        own = bare.model_dump_json(exclude={"layout", "key_in"})
        if settings.key_due:
            # Each machine must answer to this setup, which shows that it can follow a change of the key.
            own += " key due"
        digest = _digests.of(id, own + self._layout_digest, self._users_json if setup.users else None)
        return setup.model_copy(update={"digest": digest})

    @cached_property
    def _layout_digest(self) -> str:
        """Worked out once: every machine has every other's line."""
        return _digest(self._layout.model_dump_json()) if self._layout else ""

    @cached_property
    def behind(self) -> dict[str, str]:
        """Silent machines are left out: they converge when they return."""
        ids = sorted({*self.machines, *self.reports})
        _digests.keep_only(self._machine_set)
        return {id: digest for id in ids if (digest := self._lacks(id)) is not None}

    def _lacks(self, id: str) -> str | None:
        """The digest of the setup that the machine has yet to apply."""
        if not self.is_here(id):
            return None
        digest = setup.digest if (setup := self.desired_setup(id)) else GONE
        return None if id in self.reports and self.reports[id].applied == digest else digest

    @cached_property
    def waited_for(self) -> list[str]:
        """Those of `behind` but for the incompatible ones that have tried, and that only an operator can mend."""
        return [
            id
            for id, digest in self.behind.items()
            if id not in self.incompatible or self.reports[id].tried != digest
        ]

    @property
    def due(self) -> dict[str, str]:
        """Those of `behind` that are to converge now. A mount that came before its export would only fail."""
        server = self.settings.shared.server if self.settings.shared else None
        blank = SlurmReport()
        if server not in self.machines or server not in self.behind:
            return self.behind
        if self.reports.get(server, blank).tried == self.behind[server]:
            return self.behind
        return {
            id: digest
            for id, digest in self.behind.items()
            if id == server or digest == GONE or self.reports.get(id, blank).shared == "mounted"
        }

    @cached_property
    def _needed_for_key(self) -> list[str]:
        """The machines that must switch to a new key on time. The others take it whenever they converge."""
        busy = [id for id, member in self.members.items() if member.may_have_jobs and id in self.nodes]
        return sorted({self.settings.controller, *busy}) if self.settings.controller else []

    @cached_property
    def key_waits_for(self) -> dict[str, str]:
        """The machines that hold up a change of the key until somebody acts, and why."""
        found = {}
        for id in self._needed_for_key if self.settings.key_due else ():
            if not self.is_here(id):
                found[id] = "it is not being heard from; bring it back, or remove it if it is gone for good"
            elif self.has_old_agent(id):
                found[id] = f"its agent is too old; run `llmgw node upgrade {id}`"
        return found

    @property
    def key_can_change(self) -> bool:
        """A machine that has failed at its setup can switch all the same, since it does that first."""
        if not self.settings.key_due or self.settings.disabling or self.key_waits_for:
            return False
        return all(
            id not in self.behind or (id in self.reports and self.reports[id].tried == self.behind[id])
            for id in self._needed_for_key
        )

    def _has_applied(self, id: str) -> bool:
        setup, report = self.desired_setup(id), self.reports.get(id)
        return setup is not None and report is not None and report.applied == setup.digest

    @cached_property
    def hardware_applied(self) -> list[slurm.Member]:
        """The members whose changed hardware both they and the controller have taken up."""
        if self.settings.controller is None or not self._has_applied(self.settings.controller):
            return []
        return [
            member for id, member in self.members.items() if member.line_pending and self._has_applied(id)
        ]

    @property
    def needs_files(self) -> list[str]:
        kinds = {kind for id in self.machines if (kind := self.package_kind(id))}
        return sorted(kinds - self.settings.container_files.keys()) if self.settings.containers else []

    @property
    def all_have_containers(self) -> bool:
        known = [id for id in self.machines if id in self.nodes]
        return bool(known) and all(id in self.reports and self.reports[id].containers for id in known)

    @property
    def can_load_pyxis(self) -> bool:
        """A plugin that is `required` fails every job on a machine that lacks it."""
        return self.settings.containers and not self.settings.pyxis_loaded and self.all_have_containers

    @property
    def errors(self) -> list[str]:
        """Only those of the setups that are in force."""
        found = [
            f"{id}: {report.error}"
            for id, report in sorted(self.reports.items())
            if report.error and report.tried is not None and id not in self.incompatible
            if report.tried == self._lacks(id)
        ]
        if self.settings.containers_error and self.needs_files:
            found.append(self.settings.containers_error)
        return found

    @property
    def leaving(self) -> list[str]:
        return [id for id, member in self.members.items() if member.leaving]

    @property
    def busy(self) -> bool:
        if self.settings.disabling or self.key_can_change or self.can_load_pyxis:
            return True
        return bool(self.waited_for or self.needs_files or self.leaving or self.settings.site_proposal)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _digest_with(text: str, users: str | None) -> str:
    return _digest(text.replace('"users":[]', users, 1) if users else text)


_digests = ParseCache(_digest_with)
_texts = ParseCache(str)
