"""Write synthetic NCCL Flight Recorder dumps (format 2.10), one per rank, into the folder OUT.

Prints the ground truth as one JSON line. The ring buffer has wrapped, as in any long job.
  world  one group; FSDP-style all-gather, reduce-scatter and all-reduce.
  3d     tensor x sharded x replicated data parallel. The fault is in the culprit's
         tensor-parallel group and spreads: other ranks block in other groups. With --p2p
         the third dimension is a pipeline with batched send/recv.
  missing  the culprit never issues one all_reduce     op  it issues a broadcast instead
  size     it issues the all_reduce with another shape
Not modelled: CPU run-ahead past the blocked collective, clock skew between hosts,
TORCH_NCCL_ENABLE_TIMING, and pipeline stages that run different programs.
"""

import argparse
import json
import os
import random
import struct

SITE = "/opt/conda/lib/python3.11/site-packages/torch/"
APP = "/workspace/llm/"
T0 = 1_760_000_000 * 10**9
GAP = 4_000_000  # ns between records


# ---- torch's C++ pickler: protocol 2; memoizes only strings and shared objects (frames).
# Python's pickler memoizes every container, which makes files bigger and slower to load.
class Frame(dict):
    """A stack frame shared between entries."""


class Hole:
    """Stands for a value that is filled in per entry."""


def pint(n):
    if 0 <= n < 256:
        return b"K%c" % n
    if 0 <= n < 65536:
        return b"M" + struct.pack("<H", n)
    if -(2**31) <= n < 2**31:
        return b"J" + struct.pack("<i", n)
    return b"\x8a\x08" + struct.pack("<q", n)


class Pickler:
    def __init__(self):
        self.memo = {}

    def put(self, key):
        n = self.memo[key] = len(self.memo)
        return b"q%c" % n if n < 256 else b"r" + struct.pack("<I", n)

    def emit(self, v, out):
        key = v if isinstance(v, str) else id(v) if isinstance(v, Frame) else None
        if key in self.memo:
            n = self.memo[key]
            out.append(b"h%c" % n if n < 256 else b"j" + struct.pack("<I", n))
            return out
        if v is Hole:
            out.append(Hole)
        elif v is None or isinstance(v, bool):
            out.append({None: b"N", True: b"\x88", False: b"\x89"}[v])
        elif isinstance(v, int):
            out.append(pint(v))
        elif isinstance(v, str):
            out.append(b"X" + struct.pack("<I", len(v.encode())) + v.encode())
        elif isinstance(v, dict):
            out.append(b"}(")
            for k, x in v.items():
                self.emit(k, out)
                self.emit(x, out)
            out.append(b"u")
        else:
            out.append(b"](" if isinstance(v, list) else b"")
            for x in v:
                self.emit(x, out)
            out.append(b"e" if isinstance(v, list) else b"\x86")
        if key is not None:
            out.append(self.put(key))
        return out

    def template(self, v):
        return b"".join(b"%b" if p is Hole else p.replace(b"%", b"%%") for p in self.emit(v, []))


# ---- stacks, innermost frame first
_frames = {}


def stack(*rows):
    return [_frames.setdefault(r, Frame(name=r[0], filename=r[1], line=r[2])) for r in rows]


def api(name, line):
    return stack(
        (name, SITE + "distributed/distributed_c10d.py", line), ("wrapper", SITE + "distributed/c10d_logger.py", 83)
    )


def module(path, line):
    m = SITE + "nn/modules/module.py"
    return stack(
        ("forward", APP + path, line), ("inner", m, 1832), ("_call_impl", m, 1884), ("_wrapped_call_impl", m, 1778)
    )


FSDP = SITE + "distributed/fsdp/_fully_shard/"
LOOP = stack(
    ("train", APP + "train.py", 402),
    ("main", APP + "train.py", 511),
    ("wrapper", SITE + "distributed/elastic/multiprocessing/errors/__init__.py", 367),
    ("<module>", APP + "train.py", 530),
)
STEP = stack(("forward_backward", APP + "train.py", 251), ("train_step", APP + "train.py", 318)) + LOOP
BLOCK = module("model/block.py", 96) + module("model/transformer.py", 214) + STEP
GATHER = (
    api("all_gather_into_tensor", 4356)
    + stack(
        ("foreach_all_gather", FSDP + "_fsdp_collectives.py", 275),
        ("decorate_context", SITE + "utils/_contextlib.py", 124),
        ("unshard", FSDP + "_fsdp_param_group.py", 338),
        ("pre_forward", FSDP + "_fsdp_param_group.py", 448),
        ("_pre_forward", FSDP + "_fsdp_state.py", 253),
    )
    + BLOCK[1:]
)
SCATTER = api("reduce_scatter_tensor", 4841) + stack(  # autograd thread: short stack
    ("foreach_reduce", FSDP + "_fsdp_collectives.py", 542),
    ("decorate_context", SITE + "utils/_contextlib.py", 124),
    ("post_backward", FSDP + "_fsdp_param_group.py", 566),
    ("backward", FSDP + "_fsdp_param_group.py", 891),
    ("apply", SITE + "autograd/function.py", 317),
)
REDUCE = api("all_reduce", 3245)
TP = stack(
    ("_reduce", APP + "parallel/mappings.py", 31),
    ("forward", APP + "parallel/mappings.py", 118),
    ("apply", SITE + "autograd/function.py", 596),
) + module("parallel/layers.py", 287)
TP_BACK = (
    REDUCE
    + TP[:1]
    + stack(("backward", APP + "parallel/mappings.py", 97), ("apply", SITE + "autograd/function.py", 317))
)
BATCH = (
    stack(
        ("batch_isend_irecv", SITE + "distributed/distributed_c10d.py", 3081),
        ("exchange", APP + "parallel/pipeline.py", 143),
    )
    + STEP
)


def op(dim, name, i, o, frames, dtype="BFloat16", back=False):
    return {"dim": dim, "name": name, "i": i, "o": o, "frames": frames, "dtype": dtype, "back": back}


def program(size):
    """One training step, and the index in it of the all_reduce that goes wrong."""
    three = "tp" in size
    dp = "dp_shard" if three else "world"
    shard, act = 218112000 // size[dp], [[4096, 2, 4096]]
    part, full = [[shard]], [[shard * size[dp]]]
    gather = op(dp, "_all_gather_base", part, full, GATHER)
    scatter = op(dp, "_reduce_scatter_base", full, part, SCATTER, "Float", True)
    norm = op(
        "world",
        "all_reduce",
        [[1]],
        [[1]],
        REDUCE + stack(("clip_grad_norm", APP + "optim.py", 77), ("train_step", APP + "train.py", 331)) + LOOP,
        "Float",
    )
    stats = op(
        "world",
        "all_reduce",
        [[8]],
        [[8]],
        REDUCE + stack(("reduce_metrics", APP + "metrics.py", 58), ("train_step", APP + "train.py", 344)) + LOOP,
        "Float",
    )
    if not three:
        step = [gather] * 16 + [scatter] * 16 + [norm, stats]
        return step, len(step) - 1
    attn = op("tp", "all_reduce", act, act, REDUCE + TP + module("model/attention.py", 171) + BLOCK)
    mlp = op("tp", "all_reduce", act, act, REDUCE + TP + module("model/mlp.py", 44) + BLOCK)
    back = op("tp", "all_reduce", act, act, TP_BACK, back=True)
    if "pp" not in size:
        replicate = op(
            "dp_replicate",
            "all_reduce",
            part,
            part,
            REDUCE + stack(("foreach_reduce", FSDP + "_fsdp_collectives.py", 571)) + SCATTER[3:],
            "Float",
            True,
        )
        return [gather, attn, mlp] * 4 + [back, back, scatter, replicate] * 4 + [norm, stats], 11
    p2p = [
        op("pp", "send", act, act, api("isend", 2655)[:1] + BATCH),
        op("pp", "recv", act, act, api("irecv", 2712)[:1] + BATCH),
        op(
            "pp",
            "coalesced",
            [],
            [],
            stack(("_coalescing_manager", SITE + "distributed/distributed_c10d.py", 2985)) + BATCH,
        ),
    ]
    return [gather, attn, mlp] * 4 + p2p + [back, back, scatter] * 4 + p2p + [norm, stats], 11


def layout(n, three, p2p):
    """Group sizes, and for each dimension and rank: (group name, member ranks)."""
    size, group = {"world": n}, {"world": [("0", range(n))] * n}
    if three:
        tp = 8 if n % 32 == 0 else 2
        outer = 4 if n % (tp * 8) == 0 else 2
        size.update({"tp": tp, "dp_shard": n // tp // outer, "pp" if p2p else "dp_replicate": outer})
        stride, names = 1, {}
        for dim in list(size)[1:]:
            group[dim] = []
            for r in range(n):
                first = r - r // stride % size[dim] * stride
                name = names.setdefault((dim, first), str(len(names) + 1))
                group[dim].append((name, range(first, first + stride * size[dim], stride)))
            stride *= size[dim]
    return size, group


def spread(step, group, n, at, culprit):
    """For each rank, the record at which it blocks."""
    blocked = dict.fromkeys(group[step[at % len(step)]["dim"]][culprit][1], at)
    i = at
    while len(blocked) < n:
        i += 1
        o = step[i % len(step)]
        if o["name"] in ("send", "recv"):
            continue  # they run as one kernel, recorded as the coalesced entry after them
        for r in list(blocked):
            members = group[o["dim"]][r][1]
            if o["dim"] == "pp":
                k = members.index(r)
                members = members[k - 1], members[(k + 1) % len(members)]
            for peer in members:
                blocked.setdefault(peer, i)
            if len(blocked) == n:
                break
    return blocked


def main(argv=None):
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    p.add_argument("out", metavar="OUT")
    p.add_argument("--ranks", type=int, required=True)
    p.add_argument("--entries", type=int, default=2000)
    p.add_argument("--fault", choices=["none", "missing", "op", "size"], default="none")
    p.add_argument("--culprit", type=int, default=0)
    p.add_argument("--groups", choices=["world", "3d"], default="world")
    p.add_argument("--p2p", action="store_true", help="with --groups 3d: make the third dimension a pipeline")
    p.add_argument("--json", action="store_true", help="write the JSON form (no stack frames) instead of pickles")
    a = p.parse_args(argv)
    if a.ranks < 2 or a.entries < 1 or not 0 <= a.culprit < a.ranks:
        p.error("need --ranks >= 2, --entries >= 1 and 0 <= --culprit < --ranks")
    if a.groups == "3d" and (a.ranks < 8 or a.ranks % 4):
        p.error("--groups 3d needs a multiple of 4 ranks, at least 8")
    if os.path.exists(a.out) and (not os.path.isdir(a.out) or os.listdir(a.out)):
        p.error("OUT must be a new or empty folder")
    os.makedirs(a.out, exist_ok=True)

    size, group = layout(a.ranks, a.groups == "3d", a.p2p)
    step, where = program(size)
    period = len(step)
    steps = 1000 + a.entries // period
    at = steps * period + where
    faulty = a.fault != "none"
    blocked = spread(step, group, a.ranks, at, a.culprit) if faulty else {}
    wrong = dict(step[where])
    if a.fault == "op":
        wrong.update(
            name="broadcast",
            frames=api("broadcast", 3145) + stack(("sync_skip_flag", APP + "data/loader.py", 203)) + LOOP,
        )
    elif a.fault == "size":
        shape = wrong["i"][0]
        wrong["i"] = wrong["o"] = [[shape[0] - 1, *shape[1:]]]

    # Counters are the same on every rank: record id -> (collective_seq_id, p2p_seq_id, op_id).
    ids, seqs, ops = [], dict.fromkeys(size, 0), dict.fromkeys(size, 0)
    for i in range((steps + 2) * period):
        o = step[i % period]
        d = o["dim"]
        seqs[d] += o["name"] not in ("recv", "coalesced")
        ops[d] += o["name"] != "coalesced"
        ids.append((0, seqs[d], ops[d]) if d == "pp" else (seqs[d], 0, ops[d]))
    packed = [tuple(map(pint, (i, *x))) for i, x in enumerate(ids)]
    pg_id = {d: k for k, d in enumerate(size)}
    desc = {d: "default_pg" if d == "world" else "mesh_" + d for d in size}
    stamp = struct.Struct("<2sq").pack

    def write_dump(r):
        rng = random.Random(r)
        tid = 139_700_000_000_000 + rng.getrandbits(24) * 4096
        stuck = blocked.get(r)
        end = stuck + 1 if faulty else steps * period
        if a.fault == "missing" and r == a.culprit:
            end, stuck = at, None

        def op_at(i):
            return wrong if i == at and r == a.culprit else step[i % period]

        def entry(o, done, record, seq, p2p, op_id, created, completed):
            d, name = o["dim"], o["name"]
            k = group[d][r][1].index(r)
            if name == "send":
                name += f" {k}->{(k + 1) % size[d]}"
            elif name == "recv":
                name += f" {k}<-{(k - 1) % size[d]}"
            return {
                "frames": o["frames"],
                "record_id": record,
                "pg_id": pg_id[d],
                "process_group": (group[d][r][0], desc[d]),
                "thread_name": f"pt_autograd_{r % 8}" if o["back"] else "python",
                "thread_id": str(tid - o["back"] * 2**33),
                "collective_seq_id": seq,
                "p2p_seq_id": p2p,
                "op_id": op_id,
                "profiling_name": "nccl:" + name,
                "time_created_ns": created,
                "input_sizes": o["i"],
                "input_dtypes": [o["dtype"]] * len(o["i"]),
                "output_sizes": o["o"],
                "output_dtypes": [o["dtype"]] * len(o["o"]),
                "state": "completed" if done else "scheduled",
                "time_discovered_started_ns": None,
                "time_discovered_completed_ns": completed,
                "retired": done,
                "timeout_ms": 600000,
                "is_p2p": d == "pp",
            }

        status = {}
        for d in size:
            mine = [i for i in range(end - 2 * period, end) if step[i % period]["dim"] == d]
            finished = [i for i in mine if i != stuck and step[i % period]["name"] not in ("send", "recv")]
            status[str(pg_id[d])] = {
                "last_enqueued_collective": max(ids[mine[-1]][:2]),
                "last_started_collective": -1,
                "last_completed_collective": max(ids[finished[-1]][:2]),
            }
        head = {
            "version": "2.10",
            "pg_config": {
                group[d][r][0]: {"name": group[d][r][0], "desc": desc[d], "ranks": str(list(group[d][r][1]))}
                for d in size
            },
            "comm_lib_version": "2.30.7",
            "pg_status": status,
        }
        pk, templates, body = Pickler(), {}, []
        parts = pk.emit(dict(head, entries=Hole), [])
        for i in range(end - a.entries, end):
            o = op_at(i)
            # The sends and recvs inside a batch have no CUDA events, so they stay "scheduled".
            done = i != stuck and o["name"] not in ("send", "recv")
            t = T0 + i * GAP + rng.getrandbits(19)
            if a.json:
                e = entry(o, done, i, *ids[i], t, t + 3 * GAP if done else 0)
                del e["frames"]
                body.append(dict(e, time_discovered_started_ns=0))
                continue
            form = templates.get((id(o), done))
            if form is None:  # the first use defines strings and frames, later ones refer to them
                e = entry(o, done, *[Hole] * 6)
                form = pk.template(e)
                templates[id(o), done] = pk.template(e)
            body.append(form % (*packed[i], stamp(b"\x8a\x08", t), stamp(b"\x8a\x08", t + 3 * GAP) if done else b"N"))
        if a.json:
            status = {k: {f: str(x) for f, x in v.items()} for k, v in status.items()}
            data = json.dumps(
                dict(head, pg_status=status, entries=body, nccl_comm_state={}), sort_keys=True, separators=(",", ":")
            ).encode()
        else:
            parts[parts.index(Hole)] = b"](" + b"".join(body) + b"e"
            data = b"\x80\x02" + b"".join(parts) + pk.put(b"top level") + b"."
        with open(os.path.join(a.out, f"nccl_trace_rank_{r}" + ".json" * a.json), "wb") as f:
            f.write(data)

    for r in range(a.ranks):
        write_dump(r)
    truth = {"fault": a.fault, "sizes": size}
    if faulty:
        truth.update(culprit=a.culprit, record_id=at)
    print(json.dumps(truth))


if __name__ == "__main__":
    main()
