"""`s3ckpt diff` on checkpoints that were sharded differently."""

import json


def test_the_sharding_makes_no_difference(in_folder, cli):
    def diff(a, b, status):
        urls = [f"{in_folder.url}/{step}steps" for step in (a, b)]
        done = cli("diff", *urls, "--json", "--norms", "--memory", "4MiB", status=status)
        return [(row["name"], row["change"], row["rank"]) for row in json.loads(done.stdout)]

    shape = (1500, 1000)
    in_folder.launch(3, shape=shape).save(1, seed=1)
    in_folder.launch(3, shape=shape).save(2, seed=1, grid=(1, 3))
    in_folder.launch(2, shape=shape).save(3, seed=1)
    in_folder.launch(3, shape=shape).save(4, seed=2, grid=(1, 3))
    assert diff(1, 2, status=0) == []
    assert diff(2, 3, status=1) == [("own", "removed", 2)]
    own = [("own", "changed", rank) for rank in range(3)]
    assert diff(1, 4, status=1) == [("cube", "changed", None), ("matrix", "changed", None), *own]
