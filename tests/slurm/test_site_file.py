import pytest

from llmgw.slurm import site_file, site_lines
from llmgw.util.errors import BadInput
from llmgw.util.text import decode
from tests.slurm.test_conf import files, lines, member

FILE = """\
# Für alle
PriorityWeightFairshare=1000 MaxArraySize=50
PartitionName=short Nodes=a,b[01-02] MaxTime=30 TRESBillingWeights="CPU=1,GRES/gpu=8"
"""
USUAL = "State=UP DefaultTime=01:00:00 MaxTime=INFINITE"


def parse(text):
    return site_file.parse(text, "p")


def written(text, start="PartitionName", members=("a", "b01")):
    return lines(files(*map(member, members), site=parse(text))["slurm.conf"], start)


def test_with_no_settings_the_partition_is_the_one_that_the_first_release_writes():
    made = lines(files(member())["slurm.conf"], "PartitionName")
    assert made == [f"PartitionName=p Nodes=ALL Default=YES {USUAL} DefMemPerCPU=7584"]


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r").encode("cp1252"),
        FILE.encode("utf-16"),
        FILE.strip().replace(" ", "\u00a0\t").encode(),
        FILE.replace(" Max", " \\ \r\n  max").encode(),
        FILE.replace("MaxTime=30", 'MaxTime = "30"\u200b').replace(",GRES", ", GRES").encode(),
        FILE.replace("=50", "=50# not Prolog=/x").encode(),
    ],
)
def test_a_file_means_the_same_however_it_is_saved(saved):
    assert parse(decode(saved)) == parse(FILE)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("Prolog=/x", "keep jobs off"),
        ("MaxArraySize=5 prologflags=Contain", "keep jobs off"),
        ("NodeName=z CPUs=4", "writes the nodes' lines"),
        ("AuthType=auth/none", "munge"),
        ("StateSaveLocation=/tmp", "its state"),
        ("include /etc/slurm/more.conf", "cannot check another file"),
        ("KillWait=5", "--notice"),
        ("JobRequeue=0", "must be requeued"),
        ("SuspendTime=60", "power saving"),
        ("PartitionName=x Nodes=ALL SuspendTime=60", "power saving"),
        ("PreemptMode=suspend,gang", "hold up a reclaim"),
        ("AccountingStorageHost=db", "accounting database"),
        ("AccountingStorageTRES=license/x", "only types of GPU"),
        ("PriorityWeightFairshar=1", "did you mean PriorityWeightFairshare"),
        ("PriorityFlags=max_tres,FAIRTREE", "would ignore 'FAIRTREE'"),
        ("MaxTime=30", "starts with PartitionName"),
        ("PartitionName=x Nodes=ALL MaxArraySize=5", "line of its own"),
        ("MinJobAge=9", "set on line 1 already"),
        ("MaxArraySize+=5", "not KEY=VALUE"),
        ("MaxArraySize=", "not KEY=VALUE"),
        ('MailDomain=""', "has no value"),
        ('MailDomain="a Prolog=/x"', "cannot hold ' '"),
        ("MailDomain=a\\b", "cannot hold"),
        ("MailDomain=“a”", "cannot hold '“'"),
        ("PartitionName=x", "has no nodes"),
        ("PartitionName=a,b Nodes=ALL", "cannot name a partition"),
        ("PartitionName=x Nodes=a[2-1]", "not a host list"),
        ("PartitionName=x Nodes=a=b", "not a node's name"),
        ("PartitionName=x Nodes=ALL Alternate=y", "no partition y"),
        ("PartitionName=p MaxTime=2d", "is no time"),
        ("PartitionName=p MaxTime=30 DefaultTime=1:00:00", "longer than the MaxTime"),
        ("PartitionName=p TRESBillingWeights=GPU=1", "does not count GPU"),
        ("PriorityWeightTRES=GRES/gpu:h100=1", "add AccountingStorageTRES=gres/gpu:h100"),
        ("PriorityWeightTRES=CPU=1,5", "is no weight"),
        ("PriorityType=priority/basic PriorityWeightAge=1", "ignores the weights"),
    ],
)
def test_a_refusal_has_the_line_and_the_reason(line, why):
    with pytest.raises(BadInput) as refusal:
        parse(f"MinJobAge=300\n\n{line}\n")
    (said,) = str(refusal.value).splitlines()
    assert said.startswith("line 3: ") and why in said


def test_every_fault_is_listed_each_by_the_line_that_it_is_on():
    text = "PartitionName=a Nodes=ALL Default=YES\nPartitionName=b Nodes=ALL \\\n Default=yes\nEpilog=/x\n"
    with pytest.raises(BadInput, match=r"^line 3: Default .*\nline 4: Epilog .*$"):
        parse(text)
    with pytest.raises(BadInput, match="config remove"):
        parse("# nothing\n")


def test_a_partition_has_only_the_nodes_that_slurm_has_and_stays_without_any():
    assert written(FILE)[1].startswith("PartitionName=short Nodes=a,b01 ")
    assert written(FILE, members=["c"])[1].startswith('PartitionName=short Nodes="" ')


@pytest.mark.parametrize(
    ("text", "built_in"),
    [
        ("PartitionName=p MaxTime=30", "Default=YES State=UP DefaultTime=30 MaxTime=30 DefMemPerCPU=7584"),
        ("PartitionName=DEFAULT MaxTime=1-0", "Default=YES State=UP DefaultTime=01:00:00 MaxTime=1-0 "),
        ("PartitionName=x Nodes=ALL Default=YES", USUAL),
        ("MaxMemPerCPU=1000", f"Default=YES {USUAL} DefMemPerCPU=1000"),
    ],
)
def test_the_built_in_partition_gives_way_to_the_sites_limits(text, built_in):
    assert written(text)[0].startswith(f"PartitionName=p Nodes=ALL {built_in}")


def test_the_sites_default_for_memory_is_not_overridden():
    assert "DefMemPerCPU" not in written("DefMemPerNode=100")[0]


def test_lists_keep_what_llmgw_needs_and_weights_get_the_plugin_that_reads_them():
    text = "SchedulerParameters=bf_continue,bf_interval=30 AccountingStorageTRES=gres/gpu:h100 PriorityWeightAge=1"
    assert written(text, ("SchedulerP", "AccountingStorageTRES", "PriorityType")) == [
        "SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=30,nohold_on_prolog_fail,bf_continue",
        "AccountingStorageTRES=gres/gpu,gres/gpu:h100",
        "PriorityType=priority/multifactor",
    ]


def test_times_are_read_as_slurm_reads_them():
    times = ["5", "5:30", "1:00:01", "2-3", "2-3:04", "0-0:0:9"]
    assert [site_lines.seconds(each) for each in times] == [300, 330, 3601, 183600, 183840, 9]


def test_slurms_complaint_gets_a_line_only_if_one_fits():
    assert site_file.line_of('Bad value "50" for MaxArraySize', FILE) == 2
    assert site_file.line_of("MaxTime or MaxArraySize is wrong", FILE) is None


@pytest.mark.parametrize(
    "item", ["sched_interval=-1", "Batch_Sched_Delay=300", "bf_interval=-1", "bf_interval=31"]
)
def test_the_pace_of_scheduling_that_lending_relies_on_cannot_be_replaced(item):
    with pytest.raises(BadInput, match=f"line 1: .*relies on .*leave {item.lower()} out"):
        parse(f"SchedulerParameters=bf_continue,{item}")
