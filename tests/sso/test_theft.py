"""What the holder of a stolen admin token does to the accounts of the issuer ends with that token."""

import time

import pytest

from llmgw.control.access import theft
from tests.sso.site import is_signed_in

pytestmark = pytest.mark.real
SUBJECT, LOGIN = "sub-hal", "hal"


async def revoke(site, since):
    return [what for _, what in await site.cluster.store.write(theft.revoke, since)]


async def test_an_account_that_was_unlinked_depends_on_the_issuer_again(site):
    await site.sign_in(SUBJECT)
    key, stolen_at = await site.key_for(LOGIN), time.time()
    assert (await site.api().delete(f"/identities/{LOGIN}")).is_success

    assert len(await revoke(site, stolen_at)) == 1
    assert not site.key_works(key)
    await site.sign_in(SUBJECT)
    assert site.key_works(key)
    assert await revoke(site, stolen_at) == []


async def test_an_account_that_was_linked_to_the_thief_goes_back_to_its_holder(site):
    await site.sign_in(SUBJECT)
    local, stolen_at = (await site.post("/accounts", login="vera"))["login"], time.time()
    await site.post(f"/identities/{LOGIN}", subject="thief")
    await site.post(f"/identities/{local}", subject=SUBJECT)

    await revoke(site, stolen_at)
    assert (site.account(LOGIN).sso.subject, site.account(local).sso) == (SUBJECT, None)


async def test_an_unlinked_account_stays_suspended_if_its_subject_has_got_another(site):
    await site.sign_in(SUBJECT)
    key, stolen_at = await site.key_for(LOGIN), time.time()
    await site.api().delete(f"/identities/{LOGIN}")
    second = await site.sign_in(SUBJECT)

    await revoke(site, stolen_at)
    assert not site.key_works(key)
    assert await is_signed_in(second)
    assert await revoke(site, stolen_at) == []


async def test_a_removed_person_whom_the_thief_let_back_in_is_out_again(site):
    await site.sign_in(SUBJECT)
    await site.api().delete(f"/accounts/{LOGIN}")
    stolen_at = time.time()
    await site.post("/accounts", login=LOGIN, role="admin", same_person=True)

    await revoke(site, stolen_at)
    assert "was removed" in await site.refusal(SUBJECT)


async def test_so_is_one_whose_subject_the_thief_set_free(site):
    await site.sign_in(SUBJECT)
    await site.api().delete(f"/accounts/{LOGIN}")
    stolen_at = time.time()
    await site.post("/accounts", login="vera")
    await site.post("/identities/vera", subject=SUBJECT)

    await revoke(site, stolen_at)
    assert "was removed" in await site.refusal(SUBJECT)
