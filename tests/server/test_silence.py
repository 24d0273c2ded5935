from llmgw.server.silence import DARK_AFTER, FAILOVER, SilenceTracker


def watch(until, *, nodes, servers=None, offset=0.0):
    """Looks once a second. Each node and server is given with the moment of its last sign of life."""
    silence = SilenceTracker()
    for now in range(until + 1):
        signs = [
            {id: min(now, last) + offset for id, last in each.items()} for each in (nodes, servers or {})
        ]
        silence.observe(*signs, now)
    return silence


def test_silence_is_the_same_whatever_the_clock_that_wrote_the_reports_says():
    for offset in (-3600.0, 0.0, 3600.0):
        silence = watch(50, nodes={"dead": 38, "alive": 50}, offset=offset)
        assert (silence.of("dead", 50), silence.of("alive", 50)) == (12, 0)


def test_a_node_that_fell_silent_with_a_server_gets_time_to_find_another_and_no_more():
    silence = watch(52, nodes={"moving": 39, "dead-before": 20, "dead-after": 47}, servers={"a": 40, "b": 52})
    assert [silence.of(node, 52) for node in ("moving", "dead-before", "dead-after")] == [0, 32, 5]
    assert watch(99, nodes={"moving": 39}, servers={"a": 40}).of("moving", 99) == 60 - FAILOVER


def test_a_server_that_still_beats_excuses_no_node():
    silence = watch(50, nodes={"dead": 38}, servers={"a": 50 - DARK_AFTER + 1})
    assert silence.of("dead", 50) == 12


def test_after_a_stall_every_node_gets_a_full_window():
    silence = watch(50, nodes={"dead": 10})
    silence.start_again(48)
    assert silence.of("dead", 50) == 2
