"""`node add`: what is asked for, and what its workflow's activities exchange."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, StringConstraints

from llmgw.proto.address import Address
from llmgw.proto.agent_api import Certificates
from llmgw.proto.agent_config import AgentConfig, MachineSettings
from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref, Seen
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.names import FabricName, Host, NodeId, ServerAddress
from llmgw.proto.views import Body

INSTALL_ROOT = Path("/opt/llmgw")
AGENT_CONFIG = Path("/etc/llmgw/agent.yaml")
AGENT_UNIT = "llmgw-agent.service"
UNINSTALL_UNIT = "llmgw-uninstall.service"
MOST_ADDRESSES = 1000
DIAL_SECONDS = 5.0

# No `%`, `$` or leading dash: ssh's configuration may put a user's name into a ProxyCommand.
User = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}$")]


class Target(NamedTuple):
    """The parts of an ssh address."""

    user: str | None
    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Target":
        user, at, place = text.strip().removeprefix("ssh://").rpartition("@")
        try:
            address = Address.parse(place, 22)
        except ValueError:
            address = None
        if address is None or place.startswith(":") or (at and not user):
            raise ValueError(
                f"{text!r} is not [user@]address[:port], such as ubuntu@gpu01 or ubuntu@[fd00::1]:2222"
            )
        # A port that was left out is ssh's configuration's to choose.
        return cls(user or None, address.host, address.port if place == str(address) else None)

    @property
    def address(self) -> str:
        """Without the user, so that a second try as another user is the same operation."""
        return str(Address(self.host, self.port)) if self.port else self.host


def onboard_ref(address: str) -> Ref:
    return Ref(id=f"onboard/{address}", kind="OnboardNode", subject=address)


def _check_target(text: str) -> str:
    Target.parse(text)
    return text


class Login(Message):
    """Paths on the server. No secret is here, so it may enter a workflow's history."""

    user: User | None = None
    identity: Path | None = None
    known_hosts: Path | None = None


class AddOptions(Body):
    """The flags of `node add`, which hold for each of its machines."""

    node: NodeId | None = None
    login: Login = Field(default_factory=Login)
    caller: User | None = None
    """Logs in when nothing else names a user."""
    ssh_agent: Path | None = None
    servers: list[ServerAddress] = Field(default_factory=list)
    settings: MachineSettings = Field(default_factory=MachineSettings)
    """Only the keys that are set replace what the node has."""
    releases: str | None = None
    ignore_checks: bool = False
    wait_for_all: bool = False
    interactive: bool = False


class AddRequest(AddOptions):
    """The machines to make nodes of."""

    addresses: list[Annotated[str, AfterValidator(_check_target)]] = Field(
        min_length=1, max_length=MOST_ADDRESSES
    )


class Adding(Message):
    """The operation that makes one machine a node."""

    address: str
    operation: str


class FabricAnswer(Body):
    """The names that an operator gives the fabrics of a new node."""

    address: str
    names: dict[FabricName, FabricName | None]
    """By the suggested name. None leaves those adapters out."""


class Onboarding(Message):
    """The stored intent."""

    run: str
    """Differs for each `node add`. A new one starts the workflow's steps again."""
    address: str
    options: AddOptions
    given: list[str]
    """The keys of `options.settings` that flags have set."""
    answers: dict[str, str | None] = Field(default_factory=dict)
    server: str | None = None
    """Of several, the one that took the command, and that has the ssh key or agent that it names."""


class OnboardIntent(Seen):
    """What `OnboardNode` is to do. With no `onboarding`, it has been cancelled or has ended."""

    onboarding: Onboarding | None


class Session(Message):
    """What the first login found, and the settings that the node is to have."""

    onboarding: Onboarding
    platform: Literal["linux-64", "linux-aarch64"]
    config: AgentConfig
    notes: list[str] = Field(default_factory=list)


class Examined(Message):
    """What doctor found on the machine."""

    notes: list[str]
    problems: list[str]
    fabrics: list[FabricSuggestion]


class Listening(Message):
    """Where a machine waits for the server to dial back."""

    host: Host
    ports: list[Annotated[int, Field(ge=1024, le=65535)]] = Field(max_length=2)
    """The lowest and the highest of its runners' ports that are free."""


class Dialled(Message):
    """What the server found when it dialled the ports of a machine's runners."""

    problem: str | None = None
    notes: list[str] = Field(default_factory=list)


class FabricCase(Message):
    """A machine's adapters, to be matched to the fabrics that the cluster knows."""

    session: Session
    suggestions: list[FabricSuggestion]


class FabricChoice(Message):
    """The fabrics that a node is to have, and those that still need a name."""

    fabrics: dict[str, list[str]]
    unnamed: list[FabricSuggestion]
    notes: list[str]


class Setup(Message):
    """The input of the setup program on the node."""

    config: AgentConfig
    run: str = ""
    certificates: Certificates | None = None
    listening: Listening | None = None


READ_ONBOARDING: Call[Ref, OnboardIntent] = Call(
    "read_onboarding", "Read which machine to add", OnboardIntent
)
LOG_IN: Call[Onboarding, Session] = Call("log_in", "Log in over ssh", Session)
INSTALL_RELEASE: Call[Session, None] = Call("install_release", "Install llmgw")
RUN_DOCTOR: Call[Session, Examined] = Call("run_doctor", "Check the machine", Examined)
CHOOSE_FABRICS: Call[FabricCase, FabricChoice] = Call(
    "choose_fabrics", "Match its adapters to fabrics", FabricChoice
)
NAME_FABRICS: Call[FabricAnswer, None] = Call("name_fabrics", "Record the fabrics' names")
DIAL_BACK: Call[Session, Dialled] = Call("dial_back", "Dial its runners' ports", Dialled)
CERTIFY_NODE: Call[Session, None] = Call("certify_node", "Issue its certificate")
START_AGENT: Call[Session, None] = Call("start_agent", "Start its agent")
SET_UP_EXPORTER: Call[Session, str] = Call("set_up_exporter", "Set up the node exporter", str)
AWAIT_JOIN: Call[Session, None] = Call("await_join", "Wait for the agent to join")
AWAIT_ENGINES: Call[Session, str] = Call("await_engines", "Wait for its engines", str)
