"""Each vendor's way of saying when to come back."""

import pytest

from rowferry.core.rate_headers import is_quota_spent, quota_headers, quota_wait, retry_after

NOW = 1_700_000_000.0  # 2023-11-14T22:13:20Z


@pytest.mark.parametrize(
    ("remaining", "others", "seconds"),
    [
        ("x-rate-limit-remaining", {"ratelimit-reset": "7"}, 7),
        ("ratelimit-remaining", {"x-rate-limit-remaining": "50", "ratelimit-reset": "7"}, 7),
        ("x-ratelimit-remaining", {"x-ratelimit-reset": "2023-11-14T22:14Z"}, 40),
        ("x-ratelimit-remaining", {"x-ratelimit-reset": "2023-11-14T23:13:25+01:00"}, 5),
        ("x-ratelimit-remaining", {"x-ratelimit-reset": "2023-11-14T22:13:19Z"}, 0),
        ("x-ratelimit-remaining", {"x-ratelimit-reset": "2023-soon"}, 0),
        ("x-ratelimit-remaining", {}, 0),
        ("x-ratelimit-remaining-requests", {"x-ratelimit-reset-requests": "6m0s"}, 360),
        ("x-ratelimit-remaining-requests", {"x-ratelimit-reset-requests": "1h2m3.5s"}, 3723.5),
        ("x-ratelimit-remaining-tokens", {"x-ratelimit-reset-tokens": "250ms"}, 0.25),
        ("anthropic-ratelimit-requests-remaining", {"anthropic-ratelimit-requests-reset": "2023-11-14T22:13:29Z"}, 9),
        ("anthropic-ratelimit-tokens-remaining", {"anthropic-ratelimit-tokens-reset": "2023-11-14T22:13:29Z"}, 9),
    ],
)
def test_a_quota_is_waited_for_only_when_spent(remaining, others, seconds):
    spent, unspent = others | {remaining: "0"}, others | {remaining: "3"}
    assert quota_wait(spent, quota_headers(spent), NOW) == seconds
    assert quota_wait(unspent, quota_headers(unspent), NOW) is None
    assert is_quota_spent(spent, NOW) and not is_quota_spent(unspent, NOW)


@pytest.mark.parametrize(("tokens", "seconds"), [("0", 60), ("900", 1)])
def test_the_longest_of_the_spent_quotas_decides(tokens, seconds):
    headers = {
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "1s",
        "x-ratelimit-remaining-tokens": tokens,
        "x-ratelimit-reset-tokens": "1m0s",
    }
    assert quota_wait(headers, quota_headers(headers), NOW) == seconds


@pytest.mark.parametrize(("remaining", "seconds"), [(0, 41), (99, None)])
def test_zendesks_quota_for_listing_tickets(remaining, seconds):
    headers = {"zendesk-ratelimit-tickets-index": f"total=100; remaining={remaining}; resets=41"}
    assert quota_wait(headers, quota_headers(headers), NOW) == seconds


@pytest.mark.parametrize(
    ("text", "seconds"), [("30", 30), ("1700000030", 30), ("1700000030000", 30), ("1699999999", 0), ("-1", None)]
)
def test_retry_after_as_an_epoch(text, seconds):
    assert retry_after({"retry-after": text}, NOW) == seconds
