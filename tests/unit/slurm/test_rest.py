"""The client against a stand-in for slurmrestd, whose replies have the shapes of Slurm 22.05's and 24.11's."""

import asyncio
import base64
import contextlib
import json
import random
import time
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hpk.config.settings import SlurmSettings
from hpk.model.flags import FlagError, parse_flags
from hpk.slurm.open import open_client
from hpk.slurm.replies import QUEUE_FORMAT, Reply, Row, Unreachable, read_queue
from hpk.slurm.rest.listing import job_line
from hpk.slurm.rest.request import describe
from hpk.slurm.rest.token import TokenError, Tokens

pytestmark = pytest.mark.usefixtures("no_pause")


@pytest.fixture
def no_pause(monkeypatch):
    monkeypatch.setattr("hpk.slurm.rest.token._PAUSE", 0)


def jwt(life: float = 900) -> str:
    claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + life}).encode()).decode().rstrip("=")
    return f"eyJhbGciOiJIUzI1NiJ9.{claims}.signature"


def number(value, version):
    return value if version == 38 else {"set": value is not None, "infinite": value is None, "number": value or 0}


class Restd:
    def __init__(self, version):
        self.version, self.token, self.jobs, self.signals, self.down = version, jwt(), {}, [], False

    async def handle(self, request):
        version, _, path = request.path.removeprefix("/slurm/v0.0.").partition("/")
        if version != str(self.version):
            return web.Response(status=404, text="Unable find requested URL")
        if path != "ping" and (self.down or request.headers["X-SLURM-USER-TOKEN"] != self.token):
            error = "Unable to contact slurm controller" if self.down else "Protocol authentication error"
            return web.json_response({"errors": [{"error": error}], "jobs": []}, status=500)
        return web.json_response({"errors": []} | await self.answer(request, path))

    async def answer(self, request, path):
        old = self.version == 38
        if path == "job/submit":
            job = (await request.json())["job"]
            if job.get("qos") == "typo":
                return {"errors": [{"error": "Invalid qos specification"}]}
            job |= {"job_id": len(self.jobs) + 1, "user_name": request.headers["X-SLURM-USER-NAME"], "partition": "b"}
            self.jobs[job["job_id"]] = job | {"job_state": "PENDING" if old else ["PENDING"]}
            return {"job_id": job["job_id"], "errors": [{"error": "Requested nodes are busy"}]}
        if request.method == "DELETE" and request.query:
            self.signals.append(dict(request.query))
        elif request.method == "DELETE":
            self.jobs[int(path[4:])]["job_state"] = "CANCELLED" if old else ["CANCELLED"]
        if path.startswith("job/"):
            return {"jobs": [job for key, job in self.jobs.items() if key == int(path[4:])]}
        limits = [{"max_time_limit": 5, "flags": ["default"]} if old else {"maximums": {"time": number(5, 42)}}]
        return {
            "jobs": [*self.jobs.values(), {"job_id": 99, "user_name": "other", "user_id": -1, "job_state": "RUNNING"}],
            "partitions": [{"name": "a"}, {"name": "b", **limits[0]}],
            "nodes": [{"name": f"n{n}", "cpus": 4, "real_memory": 100, "partitions": ["a", "b"]} for n in (1, 2)],
        }


@contextlib.asynccontextmanager
async def serving(version, folder):
    restd, application = Restd(version), web.Application()
    application.router.add_route("*", "/{path:.*}", restd.handle)
    (folder / "token").write_text(f"SLURM_JWT={restd.token}\r\n")
    async with TestServer(application) as server:
        yield restd, open_client(SlurmSettings(rest_url=str(server.make_url("/")), rest_token_file=folder / "token"))


@pytest.mark.parametrize("version", [38, 40, 42, 44])
async def test_a_jobs_life(version, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JWT", "secret")
    async with serving(version, tmp_path) as (restd, slurm):
        assert f"v0.0.{version}" in (await slurm.version()).out and slurm.no_steps
        assert await slurm.submit_once("true", {"job-name": "x"}, "tag") == Reply("accepted", "1")
        assert "SLURM_JWT" not in json.dumps(restd.jobs)
        assert [(row.id, row.state, row.key) for row in await slurm.queue(lambda text: text[:3])] == [
            ("1", "PENDING", "tag")
        ]
        await slurm.cancel(["1"], "--batch", "--signal=USR1")
        assert restd.signals == ([] if version == 38 else [{"signal": "USR1", "flags": "BATCH_JOB"}])
        await slurm.cancel_named("y")
        assert len(await slurm.jobs_named("x")) == 1
        await slurm.cancel_named("x", "--state=PENDING")
        assert (
            await slurm.jobs_named("x") == [] and (await slurm.job("1")).over and await slurm.job("5") == Row("5", "")
        )
        site = await slurm.site()
        assert site.cpus == 8 and [(each.default, each.max_time) for each in site.partitions] == [
            (False, None),
            (True, 300),
        ]
        assert (await slurm.dry_run({})).kind == "accepted" and await slurm.jobs_named("hpk-trial") == []
        assert (await slurm.dry_run({"qos": "typo"})).kind == "refused"


async def test_no_failure_is_an_empty_queue_or_a_refusal(tmp_path):
    async with serving(38, tmp_path) as (restd, slurm):
        assert await slurm.queue(str) == []
        restd.token = jwt(800)
        assert "slurm.rest_token_file" in (await slurm.queue(str)).message
        assert (await slurm.submit(tmp_path / "token", {})).kind == "doubt"
        (tmp_path / "token").write_text(restd.token)
        assert await slurm.queue(str) == []
        restd.down = True
        assert isinstance(await slurm.job("1"), Unreachable)
        assert (await slurm.submit(tmp_path / "token", {})).kind == "doubt"
        restd.down, restd.version = False, 42
        assert isinstance(await slurm.queue(str), Unreachable) and await slurm.queue(str) == []
    assert "cannot reach slurmrestd" in (await slurm.queue(str)).message


async def test_a_command_renews_the_token_before_it_expires(tmp_path, monkeypatch):
    file, first, second = tmp_path / "next", jwt(900), jwt(2000)
    file.write_text(f"Welcome\nexport SLURM_JWT='{first}'\n")
    tokens = Tokens(None, f"cat {file}", 60)
    assert await tokens.get() == first
    file.write_text(second)
    assert await tokens.get() == first
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 880)
    assert await tokens.get() == second
    file.unlink()
    monkeypatch.setattr(time, "time", lambda: now + 1990)
    assert await tokens.get() == second
    monkeypatch.setattr(time, "time", lambda: now + 2010)
    with pytest.raises(TokenError, match="No such file"):
        await tokens.get()


def test_one_client_serves_several_event_loops():
    tokens = Tokens(None, f"echo {(token := jwt())}", 60)

    async def together():
        tokens.distrust()
        return await asyncio.gather(tokens.get(), tokens.get())

    assert asyncio.run(together()) == asyncio.run(together()) == [token, token]


async def test_a_command_may_renew_the_file(tmp_path):
    (tmp_path / "token").write_text(jwt(-5))
    assert await Tokens(tmp_path / "token", f"echo {(new := jwt())} >{tmp_path}/token", 60).get() == new


@pytest.mark.parametrize(
    ("file", "command", "words"),
    [
        (Path("/no/such"), "", "cannot read slurm.rest_token_file"),
        (Path("/dev/null"), "", "gives no token"),
        (None, "true", "gave no token"),
        (None, f"echo {jwt(-5)}", "expired"),
        (None, f"echo {jwt()}; echo {jwt()} is locked >&2; false", "is locked"),
    ],
    ids=range(5),
)
async def test_errors_name_the_setting_and_not_the_token(file, command, words):
    with pytest.raises(TokenError, match=words) as caught:
        await Tokens(file, command, 60).get()
    assert "slurm.rest_token_" in str(caught.value) and "eyJ" not in str(caught.value)


def test_flags_in_both_dialects():
    flags = parse_flags("-N2 -n4 -c2 --mem=1G -t 1:30 --gres=tmp:1 --gpus-per-node=a:2 --exclusive -A 007")
    flags |= {"signal": "B:USR2@35", "no-requeue": None, "propagate": "NONE"}
    old, new = (describe(flags, "#!/bin/sh\n", "x", {"A": "b"}, version)["job"] for version in (38, 42))
    same = {"nodes": "2", "tasks": 4, "cpus_per_task": 2, "account": "007"}
    assert (same | {"memory_per_node": "1G", "exclusive": "exclusive"}).items() <= old.items()
    assert (same | {"memory_per_node": 1024, "shared": ["none"], "requeue": False}).items() <= new.items()
    assert (new["tres_per_node"], new["time_limit"]["number"], new["minimum_cpus"]) == ("gres/tmp:1,gres/gpu:a:2", 2, 8)
    assert (new["kill_warning_signal"], new["kill_warning_delay"], new["kill_warning_flags"]) == (
        "USR2",
        35,
        ["BATCH_JOB"],
    )
    assert old["environment"]["SLURM_NTASKS"] == "4" and "A=b" in new["environment"]


def test_the_old_api_gets_a_timer_for_a_warning_and_nothing_that_kills_it():
    body = describe({"time": "10", "signal": "B:USR2@35"}, "#!/bin/sh\ntrue\n", "x", {}, 38)
    assert body["script"] == "#!/bin/sh\nexport HPK_WARNING_AT=$(($(/bin/date +%s) + 535))\ntrue\n"
    assert not {"signal", "argv"} & body["job"].keys()
    with pytest.raises(FlagError, match="--batch"):
        describe({"batch": "a"}, "", "x", {}, 38)


@pytest.mark.parametrize("version", [38, 42])
@pytest.mark.parametrize("flag", ["--export=NONE", "--propagate=STACK", "--switches=1", "--sites-own", "--ntasks=x"])
def test_what_cannot_be_sent_is_refused_by_name(flag, version):
    with pytest.raises(FlagError, match=flag.partition("=")[0]):
        describe(parse_flags(flag), "#!/bin/sh\n", "x", {}, version)


def test_directives_are_not_dropped_unsaid():
    with pytest.raises(FlagError, match="#SBATCH"):
        describe({}, "#!/bin/sh\n\n# A comment\n#SBATCH -p x\n", "x", {}, 42)
    assert describe({}, "#!/bin/sh\ntrue\n#SBATCH -p x\n", "x", {}, 42)


@pytest.mark.parametrize("seed", range(30))
def test_a_job_reads_the_same_in_both_dialects(seed):
    chance = random.Random(seed)
    limit, elapsed, flag = chance.choice([None, 1, 9000]), chance.randrange(60), chance.choice(["", "COMPLETING"])
    comment = "".join(chance.choices("a|\n%i7", k=12))
    for version in (38, 42):
        job = {"job_id": 7, "comment": comment, "command": "x", "nodes": "n[1-2]", "state_reason": "None"}
        job["job_state"] = (flag or "RUNNING") if version == 38 else ["RUNNING", *flag.split()]
        numbers = {"cpus": 2, "time_limit": limit, "start_time": 10_000 - elapsed, "end_time": 20_000}
        job |= {key: number(value, version) for key, value in numbers.items()}
        row = Row(
            "7",
            flag or "RUNNING",
            comment.replace("\n", " ") + "|x",
            2,
            elapsed,
            limit and 60 * limit - elapsed,
            "n[1-2]",
        )
        assert read_queue(job_line(job, QUEUE_FORMAT, 10_000), str) == [row]
