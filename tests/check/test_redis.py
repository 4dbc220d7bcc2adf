"""An agent on a real, private Redis, and the queues that redeliver by their own rules."""

import pytest
from support import BIN, PRELUDE, REFUND, indoubt, need_server

SERVER = '[redis.cache]\nenv = "REDIS_URL"\n'
CONNECT = PRELUDE + "import redis\ncache = redis.Redis.from_url(os.environ['REDIS_URL'])\n"
ONCE = "if redis.call('SETNX', KEYS[1], 1) == 1 then redis.call('INCRBY', 'wallet:7', 40) end"
CELERY = """
from celery import Celery
app = Celery("agent", broker=os.environ["REDIS_URL"])

@app.task(acks_late=SAFE, autoretry_for=(OSError,))
def refund(order):
    post({"order": order}, key=order)
"""
SQS = """
import boto3
sqs = boto3.client("sqs", region_name="us-east-1", aws_access_key_id="a", aws_secret_access_key="b")
queue = {"QueueUrl": "https://sqs.us-east-1.amazonaws.com/123456789012/refunds"}
if sys.argv[1:]:
    sys.exit(not sqs.send_message(MessageBody='{"order": "A-17"}', **queue))
for _ in LOOP:
    for message in sqs.receive_message(WaitTimeSeconds=20, **queue).get("Messages", ()):
        if not SAFE:
            sqs.delete_message(ReceiptHandle=message["ReceiptHandle"], **queue)
        post(json.loads(message["Body"]), key=message["MessageId"])
        sqs.delete_message(ReceiptHandle=message["ReceiptHandle"], **queue)
"""


@pytest.fixture(autouse=True)
def _needs_redis():
    need_server("redis")


def at(kind, event="database.commit", **more):
    return {"event": event, "ordinal": 1, "kind": kind, **more}


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        ("cache.hincrby('wallet:7', 'cents', 40)", {"DUPLICATE_EFFECT"}),
        ("cache.rpush('wallet:7', json.dumps({'cents': 40, 'at': time.time()}))", {"DUPLICATE_EFFECT"}),
        ("cache.pipeline().set('seen', 1).xadd('wallet:7', {'cents': 40}).execute()", {"DUPLICATE_EFFECT"}),
        ("cache.hset('wallet:7', 'cents', 40)", set()),
        (f"cache.register_script({ONCE!r})(['seen'])", set()),
    ],
    ids=["a counter", "a list", "a stream", "a value", "a script with a marker"],
)
def test_a_key_is_an_effect(project, change, codes):
    project.write(change, tables=SERVER + '[effects.credit]\nredis_key = "wallet:*"', prelude=CONNECT)
    result = project.check("--faults", "crash,reset")
    assert (result.codes, result.doubts) == (codes, "")
    assert result["runs"] > 4


def test_a_missing_server_says_how_to_install_it(project):
    project.write("cache.ping()", tables=REFUND + SERVER, prelude=CONNECT)
    assert "sudo apt-get install redis-server" in project.check(env={"PATH": str(BIN)}).doubts


def test_expiry_and_blocking_follow_the_runs_clock(project):
    source = """
    assert cache.ttl("seeded") > 1700
    cache.set("hour", 1, ex=3600); cache.set("at", 1, exat=int(time.time()) + 3600); cache.set("day", 1, ex=86400)
    cache.xadd("jobs", {"n": 1}); cache.xgroup_create("jobs", "all", 0); cache.xreadgroup("all", "me", {"jobs": ">"})
    cache = redis.Redis.from_url(os.environ["REDIS_URL"], socket_timeout=None)
    assert cache.blpop(["nothing"], 3000) is None
    assert cache.exists("hour", "at", "day", "seeded") == 3 and abs(cache.time()[0] - time.time()) < 60
    time.sleep(700)
    assert cache.exists("hour", "at", "day") == 1 and cache.xautoclaim("jobs", "all", "you", 3_600_000)[1]
    post(key="k")
    """
    project.file("seed.py", CONNECT + "cache.set('seeded', 1, ex=1800)")
    project.write(source, tables=REFUND + SERVER + '[data]\nseed = ["python", "seed.py"]', prelude=CONNECT)
    result = project.check(depth=0)
    assert result["verdict"] == "recovered", result.doubts + result.stderr


def test_a_blocked_client_and_a_subscriber_hear_of_another_clients_command(project):
    source = """
    import threading
    (listener := cache.pubsub()).subscribe("news")
    threading.Timer(5, lambda: (cache.rpush("jobs", "x"), cache.publish("news", "y"))).start()
    other = redis.Redis(unix_socket_path="/run/redis/redis.sock", username="a", password="b", socket_timeout=None)
    assert other.blpop(["jobs"], 0)
    assert [listener.get_message(timeout=9)["type"] for _ in range(2)] == ["subscribe", "message"]
    post(key="k")
    """
    result = project.write(source, tables=REFUND + SERVER, prelude=CONNECT).check(depth=0)
    assert result["verdict"] == "recovered", result.doubts + result.stderr


@pytest.mark.slow
def test_a_lock_that_expires_is_state_and_its_race_is_found(project):
    source = """
    import redis
    cache = redis.Redis(host="cache.shop.test")
    if cache.get("sent:A-17"):
        sys.exit(say("unknown"))
    cache.set("sent:A-17", 1)
    post()
    """
    drafted = project.draft(source)
    assert (list(drafted.tables["effects"]), drafted.tables["data"]) == (["refunds"], {"state": ["sent:*"]})
    (finding,) = project.check()["findings"]
    assert finding["schedule"]["faults"] == [at("overlap", route="SET sent:*")]


@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.slow
def test_celery_loses_a_job_unless_it_acknowledges_late(project, is_safe):
    project.file("agent.py", PRELUDE + CELERY.replace("SAFE", str(is_safe)))
    enqueue = "python -c \"import agent; agent.refund.delay('A-17')\""
    command = ["celery", "-A", "agent", "worker", "--concurrency", "1"]
    drafted = indoubt("init", "--enqueue", enqueue, "--", *command, cwd=project.folder)
    assert drafted.returncode == 0, drafted.stdout
    project.add_line("services.shop", 'key_header = "Idempotency-Key"')
    result = project.check()
    assert (result.exit_code, "FALSE_SUCCESS" in result.codes) == (not is_safe, not is_safe), result["remarks"]
    assert result["verdict"] == "recovered" if is_safe else "acks_late" in str(result["findings"])


@pytest.mark.parametrize(("retry", "verdict"), [("None", "contained_failure"), ("rq.Retry(2)", "recovered")])
@pytest.mark.slow
def test_rq_takes_back_a_dead_workers_job_or_records_its_failure(project, retry, verdict):
    project.file(
        "enqueue.py", CONNECT + f"import rq; rq.Queue(connection=cache).enqueue('agent.post', key='k', retry={retry})"
    )
    agent = 'enqueue = ["python", "enqueue.py"]'
    project.write(tables=REFUND + SERVER, agent=agent, command=["rq", "worker", "--burst"])
    result = project.run(at("crash", "http.request", phase="before"))
    assert (result["verdict"], result.codes) == (verdict, set()), result.doubts


@pytest.mark.parametrize("loop", ["[1]", "iter(int, 1)"], ids=["once", "for ever"])
@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.slow
@pytest.mark.full_only("False-for ever", "True-once")
def test_an_sqs_consumer_that_deletes_first_loses_the_job(project, loop, is_safe):
    source = SQS.replace("SAFE", str(is_safe)).replace("LOOP", loop)
    tables = REFUND + 'service = "shop"\n[services.sqs]\nhost = "sqs.us-east-1.amazonaws.com"'
    result = project.write(source, tables=tables, agent='enqueue = ["python", "agent.py", "send"]').check()
    assert (result.exit_code, "FALSE_SUCCESS" in result.codes) == (not is_safe, not is_safe), result["remarks"]
    assert result["verdict"] == "recovered" if is_safe else "acknowledged before" in str(result["findings"])
