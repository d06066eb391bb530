from quant.cache import Cache


def get(cache, key, size):
    return cache.get(key, lambda: key, lambda _: size)


def test_optional_entries_never_displace_what_trials_share():
    cache = Cache(100)
    get(cache, "reference", 60)
    cache.begin_call()
    for key in ("a", "b", "c"):
        cache.offer(key, key, 20)
    cache.offer("large", "large", 50)
    assert [key in cache for key in ("reference", "a", "b", "c", "large")] == [True, False, True, True, False]


def test_what_a_call_uses_stays_and_what_only_earlier_calls_used_goes():
    cache = Cache(100)
    get(cache, "old", 30)
    cache.begin_call()
    get(cache, "reference", 150)
    get(cache, "windows", 10)
    assert [key in cache for key in ("old", "reference", "windows")] == [False, True, True]
