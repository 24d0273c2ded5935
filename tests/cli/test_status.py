import json

PROBLEM = {"severity": "critical", "subject": "gpu1", "what": "lost: \x1b[2Jsince\nnoon", "fix": "look"}


def test_status_exits_with_0_when_all_is_well(api, llmgw):
    api.on("GET /status", [])
    done = llmgw("ctl", "status")
    assert (done.returncode, done.stdout) == (0, "Nothing needs attention.\n")


def test_status_exits_with_1_and_shows_each_problem_with_its_fix(api, llmgw):
    api.on("GET /status", [PROBLEM | {"kind": "node_silent", "about": "node", "names": ["gpu1"]}])
    done = llmgw("ctl", "status")
    assert (done.returncode, done.stdout) == (1, "critical: gpu1: lost: since noon\n  fix: look\n")
    done = llmgw("ctl", "status", "--json")
    assert (done.returncode, json.loads(done.stdout)) == (1, [PROBLEM])
