import time

from llmgw.api.dashboard import charts
from llmgw.api.dashboard import slurm as slurm_page
from llmgw.proto.slurm_auto import AutoSettings, AutoStatus, Decision, GpuSample
from tests.dashboard.reading import MARKUP, get


def sample(minute, **more):
    usual = {"total": 16, "serving": 4, "lent": 8, "needed": 2, "wanted": 12}
    return GpuSample(at=60 * minute, **usual | more)


def test_the_chart_has_slurm_from_the_top_and_gaps_where_nothing_is_known():
    samples = [sample(0), sample(1), sample(3, needed=None, wanted=99)]
    drawn = charts.of_gpus(samples, range(0, 240, 60))
    paths = {shape.look: shape.path for shape in drawn.lines}
    assert paths["band slurm"].startswith("M12.5 0.0L37.5 0.0L37.5 50.0L12.5 50.0ZM75.0 0.0")
    assert paths["band serving"].startswith("M12.5 75.0L37.5 75.0L37.5 100.0L12.5 100.0Z")
    assert paths["line needed"] == "M12.5 87.5L37.5 87.5"
    assert paths["line wanted"] == "M12.5 75.0L37.5 75.0M75.0 100.0L100.0 100.0"
    assert drawn.summary.endswith("inference had 4 and needed ?, Slurm had 8 and wanted 99, of 16")


def test_a_point_of_many_minutes_shows_the_one_with_a_shortage():
    drawn = charts.of_gpus([sample(0), sample(1, needed=11), sample(2)], range(0, 180, 180))
    assert [words.partition(": ")[2] for _, _, words in drawn.slices] == [
        "inference had 4 and needed 11, Slurm had 8 and wanted 12, of 16"
    ]


async def test_the_page_has_the_chart_the_queue_and_the_decisions(room, monkeypatch):
    browser = await room.browser()
    page = await get(browser, "/slurm", period="1h")
    assert "Pending jobs unknown" in page.text and "/admin/auto-on" in page.links(dialogs=True)
    assert sum(given.get("class") == "slice" for _, given in page.elements) == 5

    decision = Decision(
        at=time.time(), action="recall", nodes=["gpu031"], reason=f"chat{MARKUP} wants 2 GPUs"
    )
    auto = AutoStatus(settings=AutoSettings(spare_gpus=0), detail="8 GPUs are spare", decisions=[decision])
    filled = {"auto": auto, "pending_jobs": 3, "pending_gpus": 24}
    real = slurm_page.status.status
    monkeypatch.setattr(slurm_page.status, "status", lambda db: real(db).model_copy(update=filled))
    page = await get(browser, "/slurm")
    assert "Pending jobs 3 waiting for 24 GPUs" in page.text
    assert "2m of notice · 0 spare GPUs" in page.text and "8 GPUs are spare" in page.text
    assert "/admin/auto-off" in page.links(dialogs=True)
    assert f"take back gpu031 {decision.reason}" in page.text
