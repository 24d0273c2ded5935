"""A real cluster with real llama.cpp, whose one node has a stand-in nvidia-smi and a kernel log of its own."""

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from llmgw.engines.llamacpp import builds as llamacpp
from llmgw.proto.runner import REPLICA_HEADER
from tests.support.cluster import ONE_THREAD, chat_model
from tests.support.nvidia import KernelLog, NvidiaSmi, gpus
from tests.support.waiting import until


class SickRoom:
    """Two replicas on a node with three GPUs."""

    def __init__(self, cluster):
        self.cluster, self.cards = cluster, gpus(3)
        self.smi = NvidiaSmi(cluster.folder / "nvidia-smi", self.cards)
        self.log = KernelLog(cluster.folder / "kmsg")
        package = llamacpp.packages(llamacpp.DEFAULT_VERSION, "cpu")
        program = conda.tool(Cache(cluster.cache), [package.spec], lambda _: None) / llamacpp.PROGRAM
        cluster.start(nvidia_smi=str(self.smi.path), kernel_log=str(self.log.path), llamacpp_bin=str(program))
        cluster.apply(chat_model(replicas=2, profiles=[ONE_THREAD[0] | {"gpus": 1}]))
        self._client = cluster.client()

    def settled(self, but=None):
        """Waits until just two replicas are left and serve, off the GPU `but`. Gives their ids, by GPU."""

        def found():
            every = self.cluster.replicas()
            on = {each["shards"][0]["gpus"][0]: each["id"] for each in every if each["state"] == "serving"}
            return len(every) == len(on) == 2 and but not in on and on

        return until(found, "two replicas", 300)

    def answerer(self, prompt):
        """The replica that takes a new request."""
        ask = self._client.completions.with_raw_response.create
        return ask(model="chat", prompt=prompt, max_tokens=1).headers[REPLICA_HEADER]

    def remedies(self):
        return [gpu["fault"] and gpu["fault"]["remedy"] for gpu in self.cluster.node("n1")["gpus"]]
