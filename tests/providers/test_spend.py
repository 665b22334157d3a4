"""What a request is counted as, against genai-prices and the server's own bill."""

import genai_prices
import pytest

from harness.agent import Price, Usage, cost_of
from harness_ext.openai import OpenAI
from tests.providers.asking import ask, chunks, only, stream
from tests.providers.dialects import Compatible, Messages

PLAIN = {"prompt_tokens": 1000, "completion_tokens": 50}


async def spent(model):
    pieces = []
    await ask(model, pieces.append)
    usage = [piece for piece in pieces if isinstance(piece, Usage)][-1]
    return usage, (cost_of(model, usage) or 0) / 1e9


def listed(name, provider, tier=None, **counts):
    usage = genai_prices.Usage(**counts)
    price = genai_prices.calc_price(usage, name, provider_id=provider, price_context=tier)
    return pytest.approx(float(price.total_price))


@only(Compatible)
@pytest.mark.parametrize(
    ("maker", "more"),
    [
        ("x-ai", {"completion_tokens_details": {"reasoning_tokens": 40}}),
        (None, {"total_tokens": 1090}),
        (None, {"total_tokens": "1090", "prompt_tokens_details": {"cached_tokens": -1}}),
    ],
)
async def test_reasoning_that_the_output_leaves_out_is_counted(provider, maker, more):
    usage, _ = await spent(provider.model(chunks(usage=PLAIN | more), provider=maker))
    assert (usage.input_tokens, usage.output_tokens) == (1000, 90)


@only(Compatible)
async def test_the_tier_and_the_model_that_served_a_request_set_its_price(provider):
    counts, priority = {"input_tokens": 1000, "output_tokens": 50}, {"service_tier": "priority"}
    dear = listed("gpt-5.4", "openai", priority, **counts)
    gpt = {"name": "gpt-5.4", "provider": "openai"}
    assert (await spent(provider.model(chunks(usage=PLAIN, **priority), **gpt)))[1] == dear
    assert cost_of(provider.model(options=priority, **gpt), Usage(1000, 50)) / 1e9 == dear
    deployment = provider.model(chunks(usage=PLAIN, model="gpt-5.4"), provider="openai")
    assert (await spent(deployment))[1] == listed("gpt-5.4", "openai", **counts) != dear


@only(Compatible)
async def test_the_servers_own_bill_counts(provider):
    own_key = {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.4}}
    for bill in ({"cost": 0.5}, own_key, {"cost_in_usd_ticks": 5 * 10**9}):
        assert (await spent(provider.model(chunks(usage=PLAIN | bill), price=Price(1, 1))))[
            1
        ] == 0.5


@only(Compatible)
async def test_zeros_are_left_for_the_agent_to_estimate(provider):
    pieces = []
    await ask(provider.model(chunks(usage=dict.fromkeys(PLAIN, 0))), pieces.append)
    assert pieces == []


@only(Messages)
async def test_long_lived_caches_searches_and_speed_are_paid_for(provider):
    first = {"input_tokens": 5, "cache_creation_input_tokens": 9000, "speed": "fast"}
    first["cache_creation"] = {"ephemeral_1h_input_tokens": 9000}
    last = {"input_tokens": 0, "output_tokens": 7, "server_tool_use": {"web_search_requests": 2}}
    step = stream(
        {"type": "message_start", "message": {"usage": first}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last},
        {"type": "message_stop"},
    )
    _, usd = await spent(provider.model(step, name="claude-opus-5", provider="anthropic"))
    counts = {"input_tokens": 9005, "output_tokens": 7, "web_searches": 2}
    counts |= {"cache_write_tokens": 9000, "cache_write_1h_tokens": 9000}
    assert usd == listed("claude-opus-5", "anthropic", {"speed": "fast"}, **counts)


def test_a_known_address_gives_the_provider():
    assert OpenAI("grok-4", base_url="https://api.x.ai/v1").provider == "x-ai"
