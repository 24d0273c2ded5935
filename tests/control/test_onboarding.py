import pytest

from llmgw.control.maintenance import claims
from llmgw.control.nodes import membership, onboarding
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.onboarding import AddRequest, FabricCase, Login, Session, Target
from llmgw.proto.reports import Health
from llmgw.store import machines, replicas
from llmgw.store import nodes as stored_nodes
from llmgw.util.errors import BadInput, Refused
from tests.support.stored import add_model, add_node, reconcile


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("gpu01", (None, "gpu01", None)),
        ("ubuntu@10.0.0.1:2222", ("ubuntu", "10.0.0.1", 2222)),
        ("me@corp.example@gpu01:22", ("me@corp.example", "gpu01", 22)),
        ("root@fd00::1", ("root", "fd00::1", None)),
        ("[fd00::1]", (None, "fd00::1", None)),
        ("[fd00::1]:2222", (None, "fd00::1", 2222)),
    ],
)
def test_an_address_is_read_as_ssh_reads_it(text, target):
    assert Target.parse(text) == target
    assert Target.parse(Target.parse(text).address)[1:] == target[1:]


@pytest.mark.parametrize("text", ["", "@a", "a@", ":22", "a:0", "a:port", "a b", "-oProxyCommand=x", "a;b"])
def test_what_is_not_an_address_is_refused(text):
    with pytest.raises(ValueError, match="is not"):
        Target.parse(text)


def test_node_goes_with_one_address_only(db):
    with pytest.raises(BadInput, match="--node describes one machine"):
        onboarding.add(db, "test", AddRequest(addresses=["a", "b"], node="n"))


def test_a_fabric_with_no_adapters_is_refused():
    with pytest.raises(ValueError, match="names no adapter"):
        AddRequest(addresses=["a"], settings={"fabrics": ["ib-a:"]})


def claim(db, address, boot_id, *, machine_id="cloned", was=None):
    machine = machines.Machine(address=address, login=Login(), node="gpu", boot_id=boot_id)
    onboarding.claim_name(db, machine, machine_id, was)


def test_an_earlier_key_file_is_used_again_only_while_it_exists(db, tmp_path):
    login = Login(user="admin", identity=tmp_path / "key")
    login.identity.touch()
    machines.save(db, machines.Machine(address="a", login=login))
    onboarding.add(db, "test", AddRequest(addresses=["a"]))
    assert onboarding.under_way(db, "a").options.login == login
    login.identity.unlink()
    onboarding.add(db, "test", AddRequest(addresses=["a"]))
    assert onboarding.under_way(db, "a").options.login == Login(user="admin")


def test_twins_that_are_added_side_by_side_cannot_both_have_the_name(db):
    onboarding.add(db, "test", AddRequest(addresses=["a", "b"]))
    claim(db, "a", "boot-a")
    with pytest.raises(Refused, match="two machines are called gpu: a and b"):
        claim(db, "b", "boot-b")


def test_a_silent_node_keeps_its_name_from_strangers_but_not_from_itself(db):
    claim(db, "a", "boot-1")
    add_node(db, "gpu", boot_id="boot-1", machine_id="cloned")
    stored_nodes.set_presence(db, "gpu", "lost")
    with pytest.raises(Refused, match="node remove gpu"):
        claim(db, "b", "boot-2")
    claim(db, "a", "boot-3", machine_id="rebuilt")
    claim(db, "b", "boot-4", was="gpu")
    assert [machine.address for machine in machines.named(db, "gpu")] == ["b"]


def test_a_name_is_never_reused_for_a_fabric_that_cannot_be_identified(db):
    onboarding.add(db, "test", AddRequest(addresses=["a"]))
    config = AgentConfig(node="a", servers=["s"])
    session = Session(onboarding=onboarding.under_way(db, "a"), platform="linux-64", config=config)
    suggestions = [
        FabricSuggestion(name=name, adapters=[f"mlx5_{name}"], identity=identity, description="")
        for name, identity in (("0", "known"), ("1", "other"), ("2", None))
    ]
    machines.name_fabric(db, "known", "hall")
    machines.name_fabric(db, None, "guess")
    choice = onboarding.choose_fabrics(db, FabricCase(session=session, suggestions=suggestions))
    assert (choice.fabrics, choice.unnamed) == ({"hall": ["mlx5_0"]}, suggestions[1:])


def test_each_owner_lifts_only_its_own_claim(db, state):
    add_node(db, "n1")
    add_model(db)
    claims.cordon_all(db, "test", ["n1"], "")
    claims.follow_health(db, "n1", Health(problems=["GPU 0 is gone"]))
    claims.uncordon(db, "test", "n1")
    assert [claim.owner for claim in membership.view(db, state.config, "n1").claims] == ["health"]
    assert reconcile(db, state).start == ()
    claims.follow_health(db, "n1", Health())
    assert len(reconcile(db, state).start) == 1


def test_removing_a_lost_node_frees_its_reservations(db, state):
    add_node(db, "n1")
    add_model(db)
    reconcile(db, state)
    stored_nodes.set_presence(db, "n1", "unreachable")
    with pytest.raises(Refused, match="not lost"):
        membership.remove(db, "test", "n1")
    stored_nodes.set_presence(db, "n1", "lost")
    membership.remove(db, "test", "n1")
    assert (replicas.every(db), membership.views(db, state.config)) == ([], [])


def test_one_fabric_given_twice_has_the_adapters_of_both():
    request = AddRequest(addresses=["a"], settings={"fabrics": ["ib:mlx5_0", "ib:mlx5_1"]})
    assert request.settings.fabrics == {"ib": ["mlx5_0", "mlx5_1"]}
